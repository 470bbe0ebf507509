"""The reader of launch scripts. Its oracle is bash, which runs these scripts with a torchrun that only prints."""

import random
import shutil
import subprocess
import textwrap

import pytest

from autopatch.doctor.shell import launches
from autopatch.doctor.shell.text import ScriptError

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is the oracle")
CASES = r"""
    TP=2; WORLD=$(($TP*4 - 7/-2)); A="
        --tp ${TP} \
        --world $WORLD
    "
    torchrun x.py $A "$A" '$A' \$A --a=1\
    2 2>&1 >/dev/stdout | cat

    A=(--a 1   # why
       --b "two words" '' )
    A+=(--c); B=("${A[@]}" z); B[1]=one
    torchrun x.py ${A[@]} "${B[@]}" "${A[*]}" ${#A[@]} "${A[-1]}" "${NONE[@]}" $A "${!A[@]}"

    V=4; E=
    torchrun x.py ${V:+--vp "$V 1"} ${E:+--no} ${E:-d e} "${E:-d e}" ${E-x} ${N:=5} $N "" $E "$E" a#b # --c

    P=/a/b/c.tar.gz
    torchrun x.py ${P##*/} ${P%.*} ${P%%.*} ${P#/a} ${#P} $(basename $P) `dirname $P` "$(cd /usr/lib; cd ..; pwd)"

    N=8; D=fp8
    if [[ "$D" == fp* && $N -gt 4 ]]; then A=--fp8; elif [ -z "$D" ]; then A=--none; else A=--other; fi
    [ $N -eq 8 -a ! -n "" ] && A+=" --eight" || A+=" --not"
    if ! (( N % 3 )); then A="$A --three"; fi
    [[ $D == "fp*" ]] || A+=" --quoted"
    case $D in bf16|fp16) B=--half ;; (fp?) B=--byte ;; *) B=--rest ;; esac
    torchrun x.py $A $B

    add() { local A=inner; ALL+=("$@" $A); return; ALL=lost; }
    function run { torchrun x.py "${ALL[@]}" $A "$1" $#; }
    A=outer; for size in 1 "2 3" stop 4; do [ "$size" = stop ] && break; add --size $size; done
    (A=lost); i=0; while [ $i -lt 3 ]; do ((i++)); let j=i*2; done
    run "$i $j" b

    set -- --tp 4 --rest a b
    while [[ $# -gt 0 ]]; do case "$1" in --tp) TP=$2; shift 2;; *) REST+=" $1"; shift;; esac; done
    export A=1 B="2 3"; unset A
    cat <<EOF >/dev/null
    torchrun x.py --in-a-document
    EOF
    CMD="torchrun x.py --tp $TP '$B' $A$REST"; eval $CMD

    CMD="torchrun x.py --name \"a b\" \$LATE"
    LATE=7 bash -c "$CMD"; exit 0
    torchrun x.py --after-the-end

    A="--a 1"
    bash <<END
    torchrun x.py $A "b c" \\
      --d
    END
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, *arguments, **environment):
        (tmp_path / "run.sh").write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return launches.read("run.sh", arguments, environment)

    return read


def assert_as_bash(read, text):
    script = read(text)
    printer = r"""torchrun() { shift; printf '%s\1' "$@" end; printf '\0'; }; export -f torchrun; set -f; . ./run.sh"""
    out = subprocess.run([shutil.which("bash"), "-c", printer], capture_output=True, text=True, env={}, timeout=60)
    assert not out.stderr
    expected = dict.fromkeys(tuple(line.split("\1")[:-2]) for line in out.stdout.split("\0")[:-1])
    assert expected and list(dict.fromkeys(tuple(launch.words()) for launch in script.launches)) == list(expected), text


@needs_bash
@pytest.mark.parametrize("text", CASES.split("\n\n"), ids=lambda text: text.split()[0])
def test_arguments_are_those_that_bash_gives(read, text):
    assert_as_bash(read, text)


@needs_bash
@pytest.mark.parametrize("seed", range(10))
def test_random_words_are_those_that_bash_gives(read, seed):
    rng = random.Random(seed)

    def number(depth=0):
        if depth > 2 or rng.random() < 0.3:
            return rng.choice(["N", "$N", "7", "(-3)", "${#L[@]}"])
        operator = rng.choice(["+", "-", "*", "/ 2 +", "% 4 -"])
        return rng.choice(["{} {} {}", "({} {} {})"]).format(number(depth + 1), operator, number(depth + 1))

    def piece(depth, is_quoted):
        kind = rng.randrange(7 if depth < 2 else 4)
        if kind == 0:
            return rng.choice(["--a", "=1", "/", "\\\n", "\\$", '\\"', "-\\x", " " if is_quoted else "'a  $A'"])
        if kind in (1, 2):
            return rng.choice(["${A}", "${B}", "${E}", "${U}", "${L[1]}", "${L[*]}", "${L[@]}", "${A#-}", "${B%%a*}"])
        if kind == 3:
            return f"$(( {number()} ))"
        if kind == 4 and not is_quoted:
            return f"${{{rng.choice('AEU')}{rng.choice([':-', ':+', '-', '+'])}{word(depth + 1)} {word(depth + 1)}}}"
        return "-" if is_quoted else '"' + "".join(piece(depth + 1, True) for _ in range(rng.randrange(4))) + '"'

    def word(depth=0):
        return "".join(piece(depth, False) for _ in range(rng.randint(1, 3)))

    lines = []
    for _ in range(20):
        lines += ['N=5; E=; A="-x  y "; L=(p "q r")', f"B={word()}", f"L+=({word()} z)"]
        lines.append(f"torchrun x.py {' '.join(word() for _ in range(4))} end")
    assert_as_bash(read, "\n".join(lines))


def test_each_flag_has_the_line_on_which_it_was_written(read, tmp_path):
    (tmp_path / "model.sh").write_text('# the model\nMODEL="--num-layers $1"\n')
    text = """\
        source "$(dirname "$0")/model.sh" 4
        A=(
            --a $TP
        )
        CMD="torchrun --nproc_per_node=8 --nnodes $((1 + 1)) -m autopatch x.py $MODEL ${A[@]} \\
            --b"
        export X=1 Y; Y=2; Z=3; (export Z)
        W=$TP srun -l sh -c "$CMD"
    """
    (launch,) = read(text, TP="2").launches
    places = {word.text: (word.place.file.rpartition("/")[2], word.place.line) for word in launch.arguments}
    assert launch.words() == ["--num-layers", "4", "--a", "2", "--b"] and launch.ranks() == 16
    assert launch.variables == {"W": "2", "X": "1", "Y": "2"}
    assert (places["--num-layers"], places["--a"], places["--b"]) == (("model.sh", 2), ("run.sh", 3), ("run.sh", 6))


def test_nothing_is_run_and_what_a_run_would_tell_is_marked(read, tmp_path):
    text = """\
        touch made; echo x > made; HOST=$(touch made)
        DATA=<Specify a path>
        source absent.sh
        python x.py --host $HOST --data $DATA --save $1 --n $(( $2 * 2 )) --load ${3:-here} --empty $UNSET
    """
    script = read(text)
    (launch,) = script.launches
    assert not (tmp_path / "made").exists() and [place.line for place, _ in script.doubts] == [3]
    unknown = [word.text for word in launch.arguments if not word.is_known]
    assert unknown == ["$(touch made)", "<Specify a path>", "$1", "$(( $2 * 2 ))"]
    assert "$UNSET is not set" in launch.arguments[-1].doubts[0][1] and "here" in launch.words()
    assert read(text, "out", "4").launches[0].words()[4:8] == ["--save", "out", "--n", "8"]


def test_both_sides_of_a_test_that_only_a_run_can_decide_are_read(read):
    text = """
        if [ ! -d data ]; then exit 1; fi
        if [ ! -d logs ]; then exit 1; fi
        if nvidia-smi | grep H100; then A=--fp8; else A=--bf16; fi
        while true; do python x.py $A && break; done
    """
    assert {launch.words()[0] for launch in read(text).launches} == {"--fp8", "--bf16"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_flags_and_says_that_bash_misreads_it(read, encoding):
    text = 'A="--a 1 \\\n  --é"\npython x.py $A \\\n  --b\n'
    clean, script = read(text), read(text.replace("\n", "\r\n").encode(encoding))
    assert script.launches == clean.launches and not clean.mistakes and "bash misreads" in script.mistakes[0][1]


def test_a_comment_that_cuts_a_command_short_is_a_mistake(read):
    script = read("python x.py --a \\\n  # --b \\\n  --c")
    assert script.launches[0].words() == ["--a"] and [place.line for place, _ in script.mistakes] == [3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nA="--a\npython x.py', "run.sh:2: expected the end of this quote"),
        ("if true; then\npython x.py", 'expected "fi", and found the end of the file'),
        ("\n\nfi", "run.sh:3: expected a command, and found 'fi'"),
        ("source run.sh", "calls itself without end"),
        ("A=xx\n" + "A=$A$A$A$A\n" * 40, "grows beyond"),
        (b"\x7fELF\2\1\1\0\0\0", "not text"),
    ],
)
def test_a_script_that_cannot_be_read_gets_the_cause(read, text, message):
    with pytest.raises(ScriptError, match=message):
        read(text)


def test_damaged_scripts_are_read_or_refused_but_never_crash_the_reader(read):
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        text = textwrap.dedent(rng.choice(CASES.split("\n\n")))
        cut = rng.randrange(len(text))
        try:
            read(text[:cut] + rng.choice(["", *"\"'`$(){}[]<>|&;\\#\n"]) + text[cut + rng.choice([0, 1, 5, 999]) :])
            outcomes.add("read")
        except ScriptError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
