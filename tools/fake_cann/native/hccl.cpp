// HCCL's collectives, with the dtypes and reductions that it documents for an Atlas A2.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>
#include <utility>

#include "fake.h"
#include "links.h"

namespace {

using Count = uint64_t;
enum Dtype { kInt8, kInt16, kInt32, kFloat16, kFloat32, kInt64, kUint64, kUint8, kUint16, kUint32, kFloat64, kBFloat16 };
enum Reduction { kSum, kProduct, kMax, kMin };

size_t width(Dtype dtype) {
  constexpr size_t widths[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2};
  if (dtype > kBFloat16) throw std::runtime_error("it does not take this dtype");
  return widths[dtype];
}

template <class T>
void combine(char* into, const char* other, Count count, Reduction reduction) {
  for (Count index = 0; index < count; ++index) {
    T& a = reinterpret_cast<T*>(into)[index];
    const T b = reinterpret_cast<const T*>(other)[index];
    if (reduction == kSum) a = a + b;
    if (reduction == kProduct) a = a * b;
    if (reduction == kMax && (b > a || b != b)) a = b;
    if (reduction == kMin && (b < a || b != b)) a = b;
  }
}

auto* combiner(Dtype dtype, Reduction reduction) {
  if (reduction == kProduct && (dtype == kInt16 || dtype == kBFloat16))
    throw std::runtime_error("it has no product of int16 or bfloat16");
  switch (dtype) {
    case kInt8: return &combine<int8_t>;
    case kInt16: return &combine<int16_t>;
    case kInt32: return &combine<int32_t>;
    case kInt64: return &combine<int64_t>;
    case kFloat16: return &combine<c10::Half>;
    case kFloat32: return &combine<float>;
    case kBFloat16: return &combine<c10::BFloat16>;
    default: throw std::runtime_error("it does not reduce this dtype");
  }
}

// Offsets and counts are in elements.
struct Group {
  std::string name;
  uint32_t size, rank;
  std::vector<fake::Link> links;
  fake::Pending transfers;  // the end of its sends and receives

  void send(uint32_t peer, const char* data, Count offset, Count count, Dtype dtype) {
    links.at(peer).send(data + offset * width(dtype), count * width(dtype));
  }

  void receive(uint32_t peer, char* data, Count offset, Count count, Dtype dtype) {
    const size_t bytes = count * width(dtype);
    const fake::Bytes message = links.at(peer).receive();
    if (message.size() != bytes) throw std::runtime_error("the ranks disagree on its size");
    std::memcpy(data + offset * width(dtype), message.data(), bytes);
  }

  // Receives a part from every rank, and combines them in the order of the ranks.
  void reduce(char* data, Count count, Dtype dtype, Reduction reduction) {
    auto* fold = combiner(dtype, reduction);
    fake::Bytes part(count * width(dtype));
    receive(0, data, 0, count, dtype);
    for (uint32_t peer = 1; peer < size; ++peer) {
      receive(peer, part.data(), 0, count, dtype);
      fold(data, part.data(), count, reduction);
    }
  }
};

struct Transfer {  // HcclSendRecvItem
  int is_receive;
  char* data;
  Count count;
  Dtype dtype;
  uint32_t peer;
};

template <class Body>
int launch(const char* name, Body body) {
  ++fake::launches;
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    fake::fail(std::string(name) + " failed, as " + error.what() + ".");
    return 4;  // HCCL_E_INTERNAL
  }
}

// It is done when this returns. A group's operations keep their order, as they share its links.
template <class Body>
int collective(const char* name, Group* group, Body body) {
  fake::wait_for(group->transfers);
  return launch(name, body);
}

// Between HcclGroupStart and HcclGroupEnd, transfers are collected into one batch for each group and stream.
thread_local int batch_depth = 0;
thread_local std::map<std::pair<Group*, void*>, std::vector<Transfer>> batches;

// As on a card, a batch starts when the earlier work of its stream has ended, and its own order does not matter.
int transfer(const char* name, std::vector<Transfer> batch, Group* group, void* stream) {
  if (batch_depth) {
    std::ranges::copy(batch, std::back_inserter(batches[{group, stream}]));
    return 0;
  }
  return launch(name, [&] {
    for (const Transfer& one : batch) width(one.dtype);  // a refusal comes at once
    const auto run = [batch, group](bool receives) {
      for (const Transfer& one : batch) {
        if (one.is_receive && receives) group->receive(one.peer, one.data, 0, one.count, one.dtype);
        if (!one.is_receive && !receives) group->send(one.peer, one.data, 0, one.count, one.dtype);
      }
    };
    const bool is_idle = fake::is_done(group->transfers) && fake::is_done(fake::end_of(stream));
    if (is_idle) run(false);  // so the process may end as soon as it has sent
    if (is_idle && std::ranges::none_of(batch, &Transfer::is_receive)) return;
    group->transfers = fake::enqueue(stream, group->transfers, [run, is_idle] {
      if (!is_idle) run(false);
      run(true);
    });
  });
}

}  // namespace

#define EACH_PEER for (uint32_t peer = 0; peer < group->size; ++peer)

extern "C" {
int HcclGetRootInfo(char* name) {
  std::random_device random;
  std::strcpy(name, ("fake-hccl-" + std::to_string(random()) + "-" + std::to_string(random())).c_str());
  return 0;
}

int HcclCommInitRootInfo(uint32_t size, const char* name, uint32_t rank, Group** group) {
  return launch(__func__, [&] { *group = new Group{name, size, rank, fake::connect_all(name, size, rank)}; });
}

int HcclCommInitRootInfoConfig(uint32_t size, const char* name, uint32_t rank, void* /*config*/, Group** group) {
  return HcclCommInitRootInfo(size, name, rank, group);
}

int HcclGetCommName(const Group* group, char* name) {
  std::strcpy(name, group->name.c_str());
  return 0;
}

int HcclGetCommAsyncError(const Group*, int* error) { return *error = 0; }
uint32_t HcclGetCommConfigCapability() { return 16; }  // how many of the config's fields it knows

int HcclAllReduce(char* in, char* out, Count count, Dtype dtype, Reduction reduction, Group* group) {
  return collective(__func__, group, [&] {
    combiner(dtype, reduction);  // A refusal comes before anything is sent, so that the group can go on.
    EACH_PEER group->send(peer, in, 0, count, dtype);
    group->reduce(out, count, dtype, reduction);
  });
}

int HcclReduce(char* in, char* out, Count count, Dtype dtype, Reduction reduction, uint32_t root, Group* group) {
  return collective(__func__, group, [&] {
    combiner(dtype, reduction);
    group->send(root, in, 0, count, dtype);
    if (group->rank == root) group->reduce(out, count, dtype, reduction);
  });
}

int HcclReduceScatter(char* in, char* out, Count count, Dtype dtype, Reduction reduction, Group* group) {
  return collective(__func__, group, [&] {
    combiner(dtype, reduction);
    EACH_PEER group->send(peer, in, peer * count, count, dtype);
    group->reduce(out, count, dtype, reduction);
  });
}

int HcclBroadcast(char* data, Count count, Dtype dtype, uint32_t root, Group* group) {
  return collective(__func__, group, [&] {
    if (group->rank == root) EACH_PEER group->send(peer, data, 0, count, dtype);
    group->receive(root, data, 0, count, dtype);
  });
}

int HcclScatter(char* in, char* out, Count count, Dtype dtype, uint32_t root, Group* group) {
  return collective(__func__, group, [&] {
    if (group->rank == root) EACH_PEER group->send(peer, in, peer * count, count, dtype);
    group->receive(root, out, 0, count, dtype);
  });
}

int HcclAllGather(char* in, char* out, Count count, Dtype dtype, Group* group) {
  return collective(__func__, group, [&] {
    EACH_PEER group->send(peer, in, 0, count, dtype);
    EACH_PEER group->receive(peer, out, peer * count, count, dtype);
  });
}

int HcclAlltoAll(char* in, Count in_count, Dtype in_dtype, char* out, Count out_count, Dtype out_dtype, Group* group) {
  return collective(__func__, group, [&] {
    EACH_PEER group->send(peer, in, peer * in_count, in_count, in_dtype);
    EACH_PEER group->receive(peer, out, peer * out_count, out_count, out_dtype);
  });
}

int HcclAlltoAllV(char* in, Count* in_counts, Count* in_offsets, Dtype in_dtype, char* out, Count* out_counts,
                  Count* out_offsets, Dtype out_dtype, Group* group) {
  return collective(__func__, group, [&] {
    EACH_PEER group->send(peer, in, in_offsets[peer], in_counts[peer], in_dtype);
    EACH_PEER group->receive(peer, out, out_offsets[peer], out_counts[peer], out_dtype);
  });
}

int HcclSend(char* data, Count count, Dtype dtype, uint32_t peer, Group* group, void* stream) {
  return transfer(__func__, {{false, data, count, dtype, peer}}, group, stream);
}

int HcclRecv(char* data, Count count, Dtype dtype, uint32_t peer, Group* group, void* stream) {
  return transfer(__func__, {{true, data, count, dtype, peer}}, group, stream);
}

int HcclBatchSendRecv(Transfer* transfers, uint32_t count, Group* group, void* stream) {
  return transfer(__func__, {transfers, transfers + count}, group, stream);
}

int HcclGroupStart() {
  ++batch_depth;
  return 0;
}

int HcclGroupEnd() {
  if (--batch_depth) return 0;
  for (auto& [place, batch] : std::exchange(batches, {}))
    if (const int error = transfer(__func__, batch, place.first, place.second)) return error;
  return 0;
}
}

SUCCEEDS(HcclCommDestroy) SUCCEEDS(HcclSetConfig)
