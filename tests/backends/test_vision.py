"""Images and masks under --enable compat-data, on each release of transformers. The oracle is the unpatched code."""

import inspect
import random

import pytest

import autopatch
from patched import IS_CHILD
from stock import fails_on_stock

if IS_CHILD:  # only the child's environment has these
    import torch
    import transformers
    from PIL import Image
    from torch.testing import assert_close
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    import limits

    PROCESSOR = "Qwen2VLImageProcessor" + "Fast" * transformers.__version__.startswith("4.")

pytestmark = pytest.mark.patched(options=["--enable=compat-data"], stock=True)
RELEASES = [pytest.param(name, marks=pytest.mark.patched(environment=name)) for name in ("vision", "vision-4.57")]
QWEN3 = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.fixture(autouse=True, params=RELEASES)
def release():
    torch.manual_seed(0)


def picture(rng, height, width):
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8)
    return rng.choice([Image.fromarray(pixels.numpy()), pixels.numpy(), pixels.permute(2, 0, 1).contiguous()])


def calls(name):
    return next(rule["calls"] for rule in autopatch.status()["rules"] if rule["id"] == f"compat-data.{name}")


@fails_on_stock("more than 8 dimensions")
def test_qwen_images():
    patched = getattr(transformers, PROCESSOR)
    stock = type("Stock", (patched,), {"_preprocess": autopatch.original(f"transformers.{PROCESSOR}._preprocess")})
    rng = random.Random(0)
    variants = [
        {}, QWEN3, {"temporal_patch_size": 1, "merge_size": 3}, {"temporal_patch_size": 3}, {"do_normalize": False},
        {"do_rescale": False}, {"do_rescale": False, "do_normalize": False}, {"do_resize": False},
        {"size": {"shortest_edge": 3136, "longest_edge": 5000}}, {"image_mean": 0.4, "image_std": 0.2},
    ]  # fmt: skip
    for options in variants:
        step = 28 if "do_resize" in options else 1
        sizes = [[rng.randrange(56, 600, step) for _ in range(2)] for _ in range(rng.randint(1, 3))]
        images = [picture(rng, *size) for size in sizes + sizes[:1]]
        if options == {"do_rescale": False}:
            images = [torch.rand(3, *size) for size in sizes]
        with limits.Ascend():
            found = patched(**options)(images, return_tensors="pt")
        assert_close(dict(found), dict(stock(**options)(images, return_tensors="pt")), rtol=0, atol=1e-5)


def test_a_processor_with_steps_of_its_own():
    class Centred(getattr(transformers, PROCESSOR)):
        def normalize(self, image, *args, **kwargs):
            return image - image.mean()

    ramp = torch.arange(560).div(3).to(torch.uint8)[:, None].expand(3, 560, 560)
    values = Centred()(ramp, return_tensors="pt").pixel_values
    assert values[0].mean() < 0.9 * values.min() < 0  # centred band by band, each would have the lowest value


@fails_on_stock("StopIteration")
def test_normalize():
    before, mean, std = calls("normalize"), [0.5, 0.4, 0.3], (0.2, 0.3, 0.25)
    images = torch.rand(3, 5, 7), torch.rand(5, 7, 3).permute(2, 0, 1), torch.rand(2, 4, 3, 5, 7)[:, ::2]
    for image in images:
        expected = ((image.double().movedim(-3, -1) - torch.tensor(mean)) / torch.tensor(std)).movedim(-1, -3).float()
        for kind in (torch.as_tensor, tv_tensors.Image):
            found = v2.Normalize(mean, std)(kind(image))
            assert type(found) is type(kind(image))
            assert_close(found.as_subclass(torch.Tensor), expected, rtol=0, atol=1e-6)
        assert v2.functional.normalize(image, mean, std, inplace=True) is image
        assert_close(image, expected, rtol=0, atol=1e-6)
    assert calls("normalize") == before + 3 * len(images)  # each came through the registry


def test_normalize_leaves_other_calls_alone():
    image = torch.rand(3, 4, 4)
    assert_close(v2.functional.normalize(image.double(), [0.5], [2.0]), (image.double() - 0.5) / 2)
    assert_close(v2.functional.normalize(image[:1], [0.5] * 3, [2.0] * 3), (image[:1].expand(3, 4, 4) - 0.5) / 2)
    assert_close(v2.functional.normalize(image + 999, [999.0] * 3, [0.3] * 3), (image + 999 - 999) / 0.3)
    assert v2.functional.normalize(image.clone().requires_grad_(), [0.5] * 3, [2.0] * 3).requires_grad
    assert_close(torch.jit.script(v2.functional.normalize)(image, [0.5] * 3, [2.0] * 3), (image - 0.5) / 2)
    for arguments, error in (((image, [0] * 3, [1, 0, 1]), ValueError), ((image.long(), [0] * 3, [1] * 3), TypeError)):
        with pytest.raises(error):
            v2.functional.normalize(*arguments)


@fails_on_stock("no vmap")
def test_standard_masks():
    from transformers import masking_utils as masks

    if "cache_position" not in inspect.signature(masks.sdpa_mask).parameters:
        pytest.skip("they need no vmap in this release")
    stock, rng = autopatch.original("transformers.masking_utils.sdpa_mask"), random.Random(0)
    for _ in range(20):
        batch, keys, offset = rng.randint(1, 3), rng.randint(2, 9), rng.randint(0, 2)
        packed = masks.packed_sequence_mask_function(torch.rand(batch, keys + offset).round().cumsum(1))
        patterns = [
            masks.sliding_window_causal_mask_function(3),
            masks.chunked_causal_mask_function(3, torch.randint(3, (batch,))),
            masks.and_masks(masks.causal_mask_function, packed),
        ]
        queries, padding = torch.arange(rng.randrange(keys), keys) + offset, torch.rand(batch, keys + offset) > 0.3
        arguments = (batch, queries, keys, offset, rng.choice(patterns), rng.choice([None, padding]))
        with limits.no_vmap():
            found = masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](*arguments, allow_is_causal_skip=False)
            additive = masks.ALL_MASK_ATTENTION_FUNCTIONS["eager"](*arguments)
        assert torch.equal(found, stock(*arguments, allow_is_causal_skip=False)) and torch.equal(found, additive == 0)
