// What a translated kernel may ask of the machine. Kernels include this, so it stays light.
#pragma once
#include <initializer_list>

namespace emu {
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using Registers = std::initializer_list<void*>;
using Coordinates = std::initializer_list<int>;

enum class Type { f32, tf32, f16, bf16, e4m3, e5m2, e4m3fnuz, e5m2fnuz, s8, u8, s32 };
enum class Family { mfma, wmma_gfx11, wmma_gfx12 };
struct Index { u32 x, y, z; };

[[noreturn]] void fail(const char* format, ...);

// numbers.cpp
float decode(Type type, u32 bits);
u32 encode(Type type, float value, bool saturate = false);
u32 packed_fma(Type type, u32 a, u32 b, u32 c);
u32 permute_bytes(u32 low, u32 high, u32 selector);
u32 lookup_logic(u32 a, u32 b, u32 c, u32 table);

// memory.cpp
u32 shared_address(const void* pointer);
u32 map_to_rank(u32 address, u32 rank);
void* shared(u32 address);
void* cluster_shared(u32 address);
void* global(u64 address);
void* read_only_global(u64 address);
void load(Registers registers, int width, int register_width, const void* from);
void store(Registers registers, int width, void* to);
void add(Registers values, Type type, void* to);
void fence_async_proxy();
void wait_for_earlier_kernel();

// scheduler.cpp
u32 cluster_rank();
u32 lane();
void sync_block();
void named_barrier(u32 id, u32 count, bool wait);
void sync_warp(u64 mask);
u64 shuffle(u64 mask, u64 value, u32 from_lane);
u64 ballot(u64 mask, bool vote);
void cluster_arrive();
void cluster_wait();
void set_register_count(u32 count);

// copies.cpp
void mbarrier_init(u32 barrier, u32 count);
void mbarrier_expect(u32 barrier, u32 bytes);
void mbarrier_arrive(u32 barrier, u32 count);
bool mbarrier_wait(u32 barrier, u32 parity);
void copy_async(u32 to, u64 from, u32 bytes, u32 source_bytes);
void copy_commit();
void copy_wait(u32 groups_left);
void copy_arrive(u32 barrier);
void tensor_load(u32 to, u64 map, Coordinates start, u32 barrier, int multicast_mask);
void tensor_store(u64 map, Coordinates start, u32 from);
void store_async(Registers registers, u32 to, u32 barrier);
void copy_to_block(u32 to, u32 from, u32 bytes, u32 barrier);
void bulk_commit();
void bulk_wait(u32 groups_left);

// nvidia_matrix.cpp
struct Wgmma {
  int n;
  Type sum, a, b;
  u64 a_descriptor, b_descriptor;
  bool accumulate;
  int a_scale, b_scale;
  bool a_transposed, b_transposed;
};
void move_matrices(Registers registers, u32 row_address, bool transposed, bool is_store);
void mma(Type sum, Type a_type, Type b_type, Registers d, Registers a, Registers b, Registers c);
void mma_f64(Registers d, Registers a, Registers b, Registers c);
void wgmma(Wgmma instruction, Registers d, Registers a);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(u32 groups_left);

// amd_matrix.cpp
void amd_matrix(Family family, int size, int k, Type type, const void* a, const void* b, void* sums);

// These follow the running thread.
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* shared_memory;
}  // namespace emu
