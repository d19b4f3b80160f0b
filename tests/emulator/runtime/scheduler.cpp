// Threads as fibers. One warp runs until none of its lanes can; then the first warp that can run does,
// so warps drift as far apart as the program's barriers allow.
#include <sys/mman.h>
#include <ucontext.h>

#include "machine.h"

namespace emu {
Index threadIdx, blockIdx, blockDim, gridDim;
unsigned char* shared_memory;
Launch launch;
std::vector<Block> blocks;
Thread* current;

constexpr size_t STACK_BYTES = 1 << 20;
struct Fiber { jmp_buf context; };
static std::vector<Thread> threads;
static std::vector<Fiber> fibers;
static jmp_buf scheduler;
static std::function<void()> kernel;
static Meeting cluster_barrier;
static u32 alive_in_cluster;

// Unlike swapcontext, these switch with no system call.
static void suspend(Fiber& fiber) {
  if (!_setjmp(fiber.context)) _longjmp(scheduler, 1);
}

static void resume(Thread& thread) {
  current = &thread;
  thread.watched = nullptr;
  threadIdx.x = thread.index;
  blockIdx.x = thread.block->index;
  shared_memory = thread.block->shared;
  if (!_setjmp(scheduler)) _longjmp(fibers[&thread - threads.data()].context, 1);
  current = nullptr;
}

void sleep_while(const u64& word, u64 value, const char* reason) {
  if (word != value) return;
  current->watched = &word;
  current->sleeping_value = value;
  current->waits_for = reason;
  current->frame = __builtin_frame_address(0);
  suspend(fibers[current - threads.data()]);
}

static void exit_thread() {
  Block& block = *current->block;
  if (!current->bulk_stores.idle()) fail("exit while a TMA store may still read shared memory");
  if (!current->wgmmas.idle()) fail("exit with a wgmma in flight");
  current->exited = true;
  block.alive--, alive_in_cluster--;
  for (Meeting& barrier : block.barriers)
    if (barrier.arrived && !barrier.expected && barrier.arrived == block.alive) barrier.release();
  if (current->cluster_arrived && current->cluster_generation == cluster_barrier.generation) cluster_barrier.arrived--;
  if (cluster_barrier.arrived && cluster_barrier.arrived == alive_in_cluster) cluster_barrier.release();
}

static void fiber_main(int index) {
  for (;;) {
    suspend(fibers[index]);
    kernel();
    exit_thread();
  }
}

static void create_fiber(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, (void (*)())fiber_main, 1, index);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static u32 ordered(u32 position, u32 count) { return launch.reverse ? count - 1 - position : position; }

static bool run_warp(u32 warp) {
  u32 warps_in_block = (launch.threads + launch.lanes - 1) / launch.lanes;
  u32 first = warp % warps_in_block * launch.lanes, count = std::min(launch.lanes, launch.threads - first);
  Thread* lanes = &threads[warp / warps_in_block * launch.threads + first];
  bool ran = false;
  for (bool again = true; again;) {
    again = false;
    for (u32 position = 0; position < count; position++) {
      Thread& thread = lanes[ordered(position, count)];
      if (thread.runnable()) resume(thread), ran = again = true;
    }
  }
  return ran;
}

[[noreturn]] static void report_deadlock() {
  auto place = [](Thread& thread) {
    return thread.exited ? "have exited" : "wait for " + (thread.waits_for + call_sites(thread.frame));
  };
  std::string report = "deadlock";
  for (size_t first = 0, last = 0; first < threads.size(); first = ++last) {
    Block* block = threads[first].block;
    std::string where = place(threads[first]);
    while (last + 1 < threads.size() && threads[last + 1].block == block && place(threads[last + 1]) == where) last++;
    report += "\nblock " + std::to_string(block->index) + ", threads " + std::to_string(threads[first].index) + "-" +
              std::to_string(threads[last].index) + " " + where;
  }
  for (Block& block : blocks)
    for (auto& [offset, barrier] : block.mbarriers)
      report += "\nblock " + std::to_string(block.index) + ", mbarrier at " + std::to_string(offset) + ": parity " +
                std::to_string(barrier.phase) + " lacks " + std::to_string(barrier.pending) + " of " +
                std::to_string(barrier.expected) + " arrivals and " + std::to_string(barrier.bytes) + " bytes";
  fail("%s", report.c_str());
}

static void run_cluster(u32 cluster) {
  blocks.assign(launch.cluster, {});
  for (u32 rank = 0; rank < launch.cluster; rank++) {
    blocks[rank] = {cluster * launch.cluster + rank, rank, launch.threads, map_shared(rank)};
    blocks[rank].last_writes.resize(launch.shared_bytes / 16 + 1);
    for (u32 index = 0; index < launch.threads; index++) threads[rank * launch.threads + index] = {&blocks[rank], index};
  }
  cluster_barrier = {};
  alive_in_cluster = threads.size();
  u32 warps = (launch.threads + launch.lanes - 1) / launch.lanes * launch.cluster;
  while (alive_in_cluster) {
    bool ran = false;
    for (u32 position = 0; position < warps && !ran; position++) ran = run_warp(ordered(position, warps));
    for (u32 position = 0; position < threads.size() && !ran; position++)
      ran = land_copies_for(threads[ordered(position, threads.size())].watched);
    if (!ran) report_deadlock();
  }
  for (Block& block : blocks)
    for (auto& [offset, barrier] : block.mbarriers)
      if (!barrier.in_flight.empty()) fail("block %u exited with a copy in flight to the mbarrier at %u", block.index, offset);
}

void run_grid(std::function<void()> entry) {
  kernel = entry;
  blockDim = {launch.threads, 1, 1};
  gridDim = {launch.blocks, 1, 1};
  threads.resize(launch.threads * launch.cluster);
  fibers.resize(threads.size());
  for (size_t index = 0; index < fibers.size(); index++) create_fiber(index);
  u32 clusters = launch.blocks / launch.cluster;
  for (u32 position = 0; position < clusters; position++) run_cluster(ordered(position, clusters));
}

void Queue::issue(std::function<void()> effect) {
  if (launch.eager) effect();
  else open.push_back(std::move(effect));
}

void Queue::finish(size_t groups_left) {
  for (; groups.size() > groups_left; groups.pop_front())
    for (auto& effect : groups.front()) effect();
}

bool Queue::idle() const {
  return open.empty() && std::all_of(groups.begin(), groups.end(), [](auto& group) { return group.empty(); });
}

u32 cluster_rank() { return current->block->rank; }
u32 lane() { return current->index % launch.lanes; }

static void meet(Meeting& meeting, u32 count, u32 seat, const char* name, void* payload, void (*action)(void**)) {
  if (meeting.arrived && meeting.name != name) fail("divergence: this lane is at %s, others are at %s", name, meeting.name);
  if (!meeting.arrived) std::fill_n(meeting.payloads, 128, nullptr);
  meeting.name = name;
  meeting.payloads[seat] = payload;
  if (++meeting.arrived < count) return sleep_while(meeting.generation, meeting.generation, name);
  action(meeting.payloads);
  meeting.release();
}

static void with_lanes(u64 mask, const char* name, void* payload, void (*action)(void**)) {
  u32 warp = current->index / launch.lanes, present = std::min(launch.lanes, launch.threads - warp * launch.lanes);
  mask &= ~0ull >> (64 - present);
  if (!(mask >> lane() & 1)) fail("%s with a mask that leaves out its own lane", name);
  meet(current->block->warp_meetings[{warp, mask}], __builtin_popcountll(mask), lane(), name, payload, action);
}

void with_warp(const char* name, void* payload, void (*action)(void**)) {
  if (launch.threads % launch.lanes) fail("%s needs whole warps", name);
  with_lanes(~0ull, name, payload, action);
}

void with_warp_group(const char* name, void* payload, void (*action)(void**)) {
  meet(current->block->warp_group_meetings[current->index / 128], 128, current->index % 128, name, payload, action);
}

void sync_warp(u64 mask) {
  with_lanes(mask, "a warp barrier", nullptr, [](void**) {});
}

u64 shuffle(u64 mask, u64 value, u32 from_lane) {
  struct Exchange { u64 value, from_lane, result; } mine{value, from_lane};
  with_lanes(mask, "a shuffle", &mine, [](void** payloads) {
    auto lanes = (Exchange**)payloads;
    for (u32 each = 0; each < launch.lanes; each++)
      if (Exchange* to = lanes[each]) to->result = lanes[to->from_lane] ? lanes[to->from_lane]->value : ~0ull;
  });
  return mine.result;
}

u64 ballot(u64 mask, bool vote) {
  u64 mine = vote;
  with_lanes(mask, "a vote", &mine, [](void** payloads) {
    u64 votes = 0, **lanes = (u64**)payloads;
    for (u32 each = 0; each < launch.lanes; each++) votes |= lanes[each] ? *lanes[each] << each : 0;
    for (u32 each = 0; each < launch.lanes; each++)
      if (lanes[each]) *lanes[each] = votes;
  });
  return mine;
}

void named_barrier(u32 id, u32 count, bool wait) {
  if (id > 15 || count % 32 || count > launch.threads) fail("barrier %u with a count of %u is not legal", id, count);
  Meeting& barrier = current->block->barriers[id];
  if (barrier.arrived && barrier.expected != count)
    fail("barrier %u is in use with a count of %u, not %u (0 is the block)", id, barrier.expected, count);
  barrier.expected = count;
  if (++barrier.arrived == (count ? count : current->block->alive)) barrier.release();
  else if (wait) sleep_while(barrier.generation, barrier.generation, "a block barrier");
  // Barriers count warps, so a lane must not come round to one again before its neighbours.
  if (!wait) sync_warp(~0ull);
}

void sync_block() { named_barrier(0, 0, true); }

void cluster_arrive() {
  if (current->cluster_arrived) fail("a second barrier.cluster.arrive with no wait between");
  current->cluster_arrived = true;
  current->cluster_generation = cluster_barrier.generation;
  if (++cluster_barrier.arrived == alive_in_cluster) cluster_barrier.release();
}

void cluster_wait() {
  if (!current->cluster_arrived) fail("barrier.cluster.wait with no arrive");
  sleep_while(cluster_barrier.generation, current->cluster_generation, "the cluster barrier");
  current->cluster_arrived = false;
}

void set_register_count(u32 count) {
  if (count < 24 || count > 256 || count % 8) fail("setmaxnreg of %u", count);
  with_warp_group("setmaxnreg", &count, [](void** payloads) {
    auto& registers = current->block->registers;
    registers[current->index / 128] = *(u32*)payloads[0];
    u32 total = 0;
    for (auto [group, each] : registers) total += each * 128;
    if (total > 65536) fail("setmaxnreg asks for %u registers in all, and would wait for ever", total);
  });
}
}  // namespace emu
