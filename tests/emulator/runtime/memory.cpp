// Global and shared memory. Each buffer and each block's shared memory lies alone in the middle of a
// wide slot of addresses, so a stray access names the buffer that it missed.
#include <fcntl.h>
#include <sys/mman.h>

#include "machine.h"

namespace emu {
constexpr u64 ARENA = 0x200000000000, SLOT = 1ull << 36, SHARED_SLOTS = 16, SLOTS = 256;
// A shared address holds the block's rank above the offset. The first kilobyte is the system's.
constexpr u32 RANK_SHIFT = 24, SHARED_START = 1024;

struct Region { std::string name, role; u8* start; u64 bytes; };
static Region regions[SLOTS];
static u64 next_slot = SHARED_SLOTS, now = 0;

static u64 slot_of(const void* address) { return ((u64)address - ARENA) / SLOT; }

static u8* map_slot(u64 slot, u64 bytes, int flags, int file) {
  void* wanted = (void*)(ARENA + slot * SLOT + SLOT / 2);
  if (mmap(wanted, bytes, PROT_READ | PROT_WRITE, flags, file, 0) != wanted) fail("cannot map %llu bytes", bytes);
  return (u8*)wanted;
}

// The file starts with `alignment` spare bytes, so the buffer is no better aligned than it promises.
u8* map_buffer(const std::string& name, const std::string& role, const std::string& path, u64 bytes, u64 alignment) {
  u8* start = map_slot(next_slot, bytes + alignment, MAP_SHARED, open(path.c_str(), O_RDWR)) + alignment;
  regions[next_slot++] = {name, role, start, bytes};
  return start;
}

u8* map_shared(u32 rank) {
  Region& region = regions[rank];
  if (!region.start)
    region = {"shared memory", "", map_slot(rank, launch.shared_bytes + 1, MAP_PRIVATE | MAP_ANONYMOUS, -1), launch.shared_bytes};
  memset(region.start, POISON, region.bytes);
  return region.start;
}

void check(const void* address, u64 bytes, u64 alignment, bool is_write) {
  u64 slot = slot_of(address);
  if (slot >= SLOTS) return;  // a thread's own variable
  Region& region = regions[slot];
  const char *name = region.name.c_str(), *access = is_write ? "write" : "read";
  long long offset = (u8*)address - region.start;
  if (offset < 0 || offset + bytes > region.bytes)
    fail("out of bounds: %s of %llu bytes at byte %lld of %s, which has %llu", access, bytes, offset, name, region.bytes);
  if ((u64)address % alignment) fail("misaligned: %s of %llu bytes at byte %lld of %s", access, bytes, offset, name);
  if (slot < SHARED_SLOTS) {
    if (!blocks[slot].alive) fail("%s of the shared memory of block %u, which has exited", access, blocks[slot].index);
    if (is_write) blocks[slot].last_writes[offset / 16] = {++now, current};
    return;
  }
  if (is_write && (region.role == "input" || region.role == "produced")) fail("write to the input %s", name);
  if (launch.dependent && current && region.role != "input" && !current->block->waited_for_earlier_kernel)
    fail("%s of %s before griddepcontrol.wait", access, name);
}

void wait_for_earlier_kernel() { current->block->waited_for_earlier_kernel = true; }
void fence_async_proxy() { current->proxy_fence_time = ++now; }

u32 shared_address(const void* pointer) {
  u64 slot = slot_of(pointer);
  if (slot >= SHARED_SLOTS) fail("this pointer is not into shared memory");
  return (slot << RANK_SHIFT) + SHARED_START + ((u8*)pointer - regions[slot].start);
}

u32 map_to_rank(u32 address, u32 rank) {
  if (rank >= launch.cluster) fail("rank %u in a cluster of %u", rank, launch.cluster);
  return address % (1 << RANK_SHIFT) | rank << RANK_SHIFT;
}

Block& block_of(u32 address) {
  if (address >> RANK_SHIFT >= launch.cluster) fail("out of bounds: the shared address %#x", address);
  return blocks[address >> RANK_SHIFT];
}

void* cluster_shared(u32 address) { return block_of(address).shared + address % (1 << RANK_SHIFT) - SHARED_START; }

void* shared(u32 address) {
  if (&block_of(address) != current->block) fail("the shared address %#x is another block's", address);
  return cluster_shared(address);
}

void* global(u64 address) {
  u64 slot = slot_of((void*)address);
  if (slot < SHARED_SLOTS || slot >= next_slot) fail("out of bounds: %#llx is not a global address", address);
  return (void*)address;
}

void* read_only_global(u64 address) {
  Region& region = regions[slot_of(global(address))];
  if (region.role == "output" || region.role == "zeroed")
    fail("a non-coherent load of %s, which this kernel writes", region.name.c_str());
  return (void*)address;
}

u8* async_shared(u32 address, u32 bytes, bool is_write) {
  u8* start = (u8*)cluster_shared(address);
  check(start, bytes, bytes, false);
  Block& block = block_of(address);
  GenericWrite& last = block.last_writes[(start - block.shared) / 16];
  if (is_write) last = {};
  else if (last.thread && std::max(last.thread->proxy_fence_time, current->proxy_fence_time) < last.time)
    fail("thread %u wrote byte %ld of shared memory, and no fence.proxy.async comes before this asynchronous read",
         last.thread->index, start - block.shared);
  return start;
}

void load(Registers registers, int width, int register_width, const void* from) {
  check(from, registers.size() * width, registers.size() * width, false);
  for (void* each : registers) {
    memset(each, 0, register_width);
    memcpy(each, from, width);
    from = (u8*)from + width;
  }
}

void store(Registers registers, int width, void* to) {
  check(to, registers.size() * width, registers.size() * width, true);
  for (void* each : registers) to = mempcpy(to, each, width);
}

void add(Registers values, Type type, void* to) {
  check(to, values.size() * 4, values.size() * 4, true);
  for (void* each : values) {
    if (type == Type::f32) *(float*)to += *(float*)each;
    else *(u32*)to += *(u32*)each;
    to = (u32*)to + 1;
  }
}
}  // namespace emu

// Kernels are built with -fsanitize=thread but without its library: these see every plain access.
extern "C" {
#define HOOKS(bytes)                                                                        \
  void __tsan_read##bytes(void* at) { emu::check(at, bytes, bytes, false); }                \
  void __tsan_write##bytes(void* at) { emu::check(at, bytes, bytes, true); }                \
  void __tsan_unaligned_read##bytes(void* at) { emu::check(at, bytes, 1, false); }          \
  void __tsan_unaligned_write##bytes(void* at) { emu::check(at, bytes, 1, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_init() {}

// A copied struct of 4, 8 or 16 bytes is one vector access on a GPU.
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  size_t alignment = bytes == 4 || bytes == 8 || bytes == 16 ? bytes : 1;
  emu::check(from, bytes, alignment, false);
  emu::check(to, bytes, alignment, true);
  return memmove(to, from, bytes);
}

void* __tsan_memset(void* to, int value, size_t bytes) {
  emu::check(to, bytes, 1, true);
  return memset(to, value, bytes);
}
}
