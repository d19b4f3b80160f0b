// What differs on NVIDIA chips, and what only they have.

//: warp_number
// Through a shuffle, so that the compiler knows that it is the same in every lane.
DEVICE int warp_number() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }

//: elected
DEVICE bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

//: shuffle
template <class T> DEVICE T shuffle(T x, int mask) { return __shfl_xor_sync(0xffffffffu, x, mask); }

//: from_f16
DEVICE float from_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

//: f16_pair
DEVICE unsigned f16_pair(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

//: bf16_pair
DEVICE unsigned bf16_pair(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

//: bf16_fma
// Not in place: NVRTC 13.5 would then wait for each wgmma that reads the result.
DEVICE unsigned bf16_fma(unsigned a, unsigned b, unsigned c) {
  unsigned pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

//: f16_fma
DEVICE unsigned f16_fma(unsigned a, unsigned b, unsigned c) {
  unsigned pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

//: nibble_pair
// Four-bit elements i and i + 1, in the low bits of the two halves of `base`.
DEVICE unsigned nibble_pair(const unsigned* words, int i, unsigned base) {
  unsigned pair, bytes = __byte_perm(words[i / 8], words[i / 8] >> 4, i % 8 / 2 * 0x0101 + 0x0400);
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(bytes), "r"(base));
  return pair;
}

//: exp2_f32
DEVICE float exp2_f32(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

//: reciprocal_f32
DEVICE float reciprocal_f32(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

//: coarse_tanh_f32
DEVICE float coarse_tanh_f32(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }

//: max_f32
DEVICE float max_f32(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

//: min_f32
DEVICE float min_f32(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

//: shared
DEVICE unsigned shared(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

//: copy_async
// Without a source, zeros are written.
template <int N> DEVICE void copy_async(void* to, const void* from, bool inside) {
  if (N == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" :: "r"(shared(to)), "l"(from), "n"(N), "r"(inside ? N : 0) : "memory");
  }
}

//: copy_commit
DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

//: copy_wait
#define copy_wait(PENDING) asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory")

//: copy_wait_all
DEVICE void copy_wait_all() { copy_commit(); copy_wait(0); }

//: consumer_barrier
#define consumer_barrier(THREADS) asm volatile("bar.sync 1, %0;" :: "n"(THREADS) : "memory")

//: team_barrier
#define team_barrier(TEAM, THREADS) asm volatile("bar.sync %0, %1;" :: "r"(2 + TEAM), "n"(THREADS) : "memory")

//: cluster_arrive
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

//: cluster_wait
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

//: in_block
// The same place in the shared memory of another block of the cluster.
DEVICE unsigned in_block(const void* pointer, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared(pointer)), "r"(rank));
  return address;
}

//: send
template <int WORDS> DEVICE void send(void* to, const unsigned* x, void* barrier, int rank) {
  const unsigned address = in_block(to, rank), signal = in_block(barrier, rank);
  if constexpr (WORDS == 4) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                 :: "r"(address), "r"(signal), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
  } else if constexpr (WORDS == 2) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];"
                 :: "r"(address), "r"(signal), "r"(x[0]), "r"(x[1]) : "memory");
  } else {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];"
                 :: "r"(address), "r"(signal), "r"(x[0]) : "memory");
  }
}

//: send_in_bulk
DEVICE void send_in_bulk(void* to, const void* from, int bytes, void* barrier, int rank) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(in_block(to, rank)), "r"(shared(from)), "r"(bytes), "r"(in_block(barrier, rank)) : "memory");
}

//: take_baton
DEVICE void take_baton(int group) { asm volatile("bar.sync %0, 256;" :: "r"(2 + group) : "memory"); }

//: pass_baton
DEVICE void pass_baton(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(2 + group) : "memory"); }

//: let_next_kernel_start
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

//: wait_for_previous_kernel
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

//: give_registers
#define give_registers(COUNT) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT))

//: take_registers
#define take_registers(COUNT) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT))

//: fence_async_proxy
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

//: barriers_init
DEVICE void barriers_init(double* barriers, int count, int arrivals) {
  UNROLL for (int i = 0; i < count; ++i) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared(barriers + i)), "r"(arrivals) : "memory");
  }
}

//: fence_barriers_init
DEVICE void fence_barriers_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

//: barrier_wait
DEVICE void barrier_wait(void* barrier, int parity) {
  unsigned done;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(shared(barrier)), "r"(parity) : "memory");
  } while (!done);
}

//: barrier_arrive
DEVICE void barrier_arrive(void* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared(barrier)) : "memory");
}

//: barrier_arrive_after_copies
DEVICE void barrier_arrive_after_copies(void* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared(barrier)) : "memory");
}

//: barrier_expect
DEVICE void barrier_expect(void* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(shared(barrier)), "r"(bytes) : "memory");
}

//: warp_release
DEVICE void warp_release(void* barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(barrier);
}

//: warp_release_in_cluster
// Lane n tells block n, whose producer also writes to this block's slot.
DEVICE void warp_release_in_cluster(void* barrier, int blocks) {
  __syncwarp();
  if (threadIdx.x % 32 < blocks) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(in_block(barrier, threadIdx.x % 32)) : "memory");
  }
}

//: warm_l2
DEVICE void warm_l2(const void* start, int bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(start), "r"(bytes)); }

//: TensorMap
struct alignas(64) TensorMap { unsigned char bytes[128]; };

//: prefetch_tensor_map
DEVICE void prefetch_tensor_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map) : "memory"); }

//: tensor_store_wait
#define tensor_store_wait(PENDING) \
  do { asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory"); __syncwarp(); } while (0)

//: descriptor
// How wgmma finds a swizzled tile: its start, the bytes between panels, and between groups of 8 rows.
DEVICE unsigned long long descriptor(const void* start, unsigned panel_bytes, unsigned swizzle_bytes) {
  const unsigned long long mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
  const unsigned low = (shared(start) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16;
  return low | (unsigned long long)(8 * swizzle_bytes >> 4) << 32 | mode << 62;
}

//: pin
// Keeps the compiler from moving work on these registers across the asynchronous dots that use them.
template <int N> DEVICE void pin(float (&x)[N]) { UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i]) :: "memory"); }
template <int N> DEVICE void pin(double (&x)[N]) { UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+d"(x[i]) :: "memory"); }
template <class T, int N> DEVICE void pin(T (&x)[N]) { UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i]) :: "memory"); }

//: dots_begin
DEVICE void dots_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

//: dots_commit
DEVICE void dots_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

//: dots_wait
#define dots_wait(PENDING) asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory")
