// The state of one running cluster, shared by the parts of the runtime.
#pragma once
#include <algorithm>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "instructions.h"

namespace emu {
constexpr u8 POISON = 0xFF;  // a NaN in every float type but the fnuz ones

// Work that was issued and has not taken effect, in commit groups.
struct Queue {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> groups;
  void issue(std::function<void()> effect);
  void commit() { groups.push_back(std::move(open)), open.clear(); }
  void finish(size_t groups_left);
  bool idle() const;
};

// Threads that wait for each other. Those that have exited no longer count.
struct Meeting {
  u64 generation = 0;
  u32 arrived = 0, expected = 0;  // an expected count of 0 means all that are alive
  const char* name = nullptr;
  void* payloads[128] = {};
  void release() { arrived = 0, generation++; }
};

struct Mbarrier {
  u64 phase = 0;
  long expected = 0, pending = 0, bytes = 0;
  std::deque<std::function<void()>> in_flight;
};

struct Thread;
struct GenericWrite { u64 time = 0; Thread* thread = nullptr; };

struct Block {
  u32 index, rank, alive;
  u8* shared;
  bool waited_for_earlier_kernel = false;
  Meeting barriers[16];
  std::map<std::pair<u32, u64>, Meeting> warp_meetings;  // by warp and lane mask
  std::map<u32, Meeting> warp_group_meetings;
  std::map<u32, Mbarrier> mbarriers;      // by offset
  std::vector<GenericWrite> last_writes;  // one for every 16 bytes
  std::map<u32, u32> registers;           // by warp group, once it has asked
};

struct Thread {
  Block* block = nullptr;
  u32 index = 0;
  bool exited = false, wgmma_fenced = false, cluster_arrived = false;
  const u64* watched = nullptr;  // the thread sleeps while this holds `sleeping_value`
  u64 sleeping_value = 0, cluster_generation = 0, proxy_fence_time = 0;
  const char* waits_for = "";
  void* frame = nullptr;
  Queue copies, bulk_stores, wgmmas;
  bool runnable() const { return !exited && (!watched || *watched != sleeping_value); }
};

struct Launch { u32 blocks, threads, shared_bytes, cluster, lanes, dependent, reverse, eager; };

struct TensorMap {  // 128 bytes, as the real one
  u64 magic, address;
  u32 rank, element_bytes, swizzle_bytes, box[5];
  u64 shape[5], strides[5];
};
constexpr u64 TENSOR_MAP_MAGIC = 0x70614d726f736e54;

extern Launch launch;
extern std::vector<Block> blocks;
extern Thread* current;

// main.cpp
std::string call_sites(void* frame);

// scheduler.cpp
void run_grid(std::function<void()> kernel);
void sleep_while(const u64& word, u64 value, const char* reason);
// Every lane brings a payload; the last to come calls `action` with all of them, in lane order.
void with_warp(const char* name, void* payload, void (*action)(void** payloads));
void with_warp_group(const char* name, void* payload, void (*action)(void** payloads));

// memory.cpp
u8* map_buffer(const std::string& name, const std::string& role, const std::string& path, u64 bytes, u64 alignment);
u8* map_shared(u32 rank);
void check(const void* address, u64 bytes, u64 alignment, bool is_write);
// The bytes at a shared address, for the async proxy: TMA and wgmma.
u8* async_shared(u32 address, u32 bytes, bool is_write);
Block& block_of(u32 address);
// The 32-, 64- and 128-byte modes exchange 16-byte chunks by the address's bits 7 to 9.
inline u32 swizzled(u32 address, u32 mode) { return mode ? address ^ (address >> 3 & (mode - 16)) : address; }

// copies.cpp
// Completes the phase of the mbarrier that a thread watches, as far as its copies in flight do.
bool land_copies_for(const u64* watched);

// numbers.cpp
int width_of(Type type);
double element(Type type, const void* elements, int index);
}  // namespace emu
