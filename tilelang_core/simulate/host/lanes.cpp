// The scheduler. Each warp runs as far as it can before the next starts, so that a missing barrier changes results.
// Blocks run one after another, unless one is spinning.
#undef _FORTIFY_SOURCE  // it refuses jumps between stacks
#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <list>
#include <memory>
#include <vector>

#include "lanes.h"

alignas(1024) char tl_host_shared[1 << 18];

namespace tl_host {
namespace {

constexpr size_t STACK_BYTES = 1 << 20;
constexpr long MOST_IDLE_PAUSES = 20'000'000;

enum State { NEW, READY, PAUSED, WITH_WARP, AT_BARRIER, DONE };

struct Fibre {
  Place place;
  State state = NEW;
  jmp_buf resume;
  std::unique_ptr<char[]> stack;
  void *site, *record;
  void (*act)(void**);
  unsigned long long needed;
};

struct Block {
  std::vector<Fibre> fibres;
  std::vector<char> shared;
};

const Launch* launch;
void (*kernel)(void**);
Fibre* current;
jmp_buf scheduler;
const char* failure;
long idle_pauses;
std::vector<std::unique_ptr<char[]>> spare_stacks;

void suspend(State state) {
  current->state = state;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void start() {
  kernel(launch->arguments);
  suspend(DONE);
}

// A context only starts a fibre: switching contexts costs a system call, and a jump does not.
__attribute__((noinline)) void step(Fibre& fibre) {
  current = &fibre;
  if (_setjmp(scheduler)) return;
  if (fibre.state != NEW) _longjmp(fibre.resume, 1);
  if (spare_stacks.empty()) spare_stacks.emplace_back(new char[STACK_BYTES]);
  fibre.stack = std::move(spare_stacks.back());
  spare_stacks.pop_back();
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibre.stack.get(), context.uc_stack.ss_size = STACK_BYTES, context.uc_link = nullptr;
  makecontext(&context, start, 0);
  setcontext(&context);
}

// Executes one instruction at which lanes wait: the earliest whose lanes are all there, or else the earliest.
bool converge(Fibre* lanes, unsigned count) {
  Fibre* chosen = nullptr;
  bool chosen_is_complete = false;
  unsigned long long seen = 0, live = 0;
  for (unsigned lane = 0; lane < count; ++lane) live |= (unsigned long long)(lanes[lane].state != DONE) << lane;
  for (unsigned first = 0; first < count; ++first) {
    if (lanes[first].state != WITH_WARP || seen >> first & 1) continue;
    unsigned long long present = 0, needed = 0;
    for (unsigned lane = first; lane < count; ++lane)
      if (lanes[lane].state == WITH_WARP && lanes[lane].site == lanes[first].site)
        present |= 1ull << lane, needed |= lanes[lane].needed;
    seen |= present;
    bool is_complete = !(needed & live & ~present);
    if (!chosen || (is_complete == chosen_is_complete ? lanes[first].site < chosen->site : is_complete))
      chosen = &lanes[first], chosen_is_complete = is_complete;
  }
  if (!chosen) return false;
  void* records[64] = {};
  for (unsigned lane = 0; lane < count; ++lane)
    if (lanes[lane].state == WITH_WARP && lanes[lane].site == chosen->site)
      records[lane] = lanes[lane].record, lanes[lane].state = READY;
  current = chosen;
  if (!_setjmp(scheduler) && chosen->act) chosen->act(records);
  return true;
}

// Returns once each lane has paused, reached a barrier or ended, or waits for a lane that has paused.
void advance_warp(Fibre* lanes, unsigned count) {
  for (bool paused = false; !failure;) {
    for (Fibre* fibre = lanes; fibre < lanes + count && !failure; ++fibre) {
      if (fibre->state > PAUSED) continue;
      step(*fibre);
      paused |= fibre->state == PAUSED;
      idle_pauses = fibre->state == PAUSED ? idle_pauses + 1 : fibre->state == WITH_WARP ? idle_pauses : 0;
      if (fibre->state == DONE) spare_stacks.push_back(std::move(fibre->stack));
    }
    if (paused || failure || !converge(lanes, count)) return;
  }
}

// Returns whether the block has ended. If not, it is spinning.
bool advance_block(Block& block) {
  size_t count = block.fibres.size(), width = launch->warp_size;
  while (!failure) {
    for (size_t first = 0; first < count; first += width) advance_warp(&block.fibres[first], std::min(width, count - first));
    size_t waiting = 0, done = 0;
    for (Fibre& fibre : block.fibres) waiting += fibre.state == AT_BARRIER, done += fibre.state == DONE;
    if (!waiting || waiting + done < count) return done == count;
    for (Fibre& fibre : block.fibres) fibre.state = fibre.state == DONE ? DONE : READY;
  }
  return false;
}

void unflatten(unsigned long long number, const unsigned* extents, unsigned* indices, unsigned* copied_extents) {
  for (int axis = 0; axis < 3; number /= extents[axis++])
    indices[axis] = number % extents[axis], copied_extents[axis] = extents[axis];
}

Block make_block(unsigned long long number) {
  const unsigned* threads = launch->threads;
  Block block{std::vector<Fibre>(threads[0] * threads[1] * threads[2]), std::vector<char>(launch->shared_bytes, -1)};
  for (unsigned thread = 0; thread < block.fibres.size(); ++thread) {
    Place& place = block.fibres[thread].place;
    unflatten(thread, threads, place.thread, place.threads);
    unflatten(number, launch->blocks, place.block, place.blocks);
    place.flat_thread = thread, place.warp = thread / launch->warp_size, place.lane = thread % launch->warp_size;
  }
  return block;
}

}  // namespace

const Place& here() { return current->place; }
void barrier() { suspend(AT_BARRIER); }
void pause() { suspend(PAUSED); }

void fail(const char* cause) {
  failure = cause;
  _longjmp(scheduler, 1);
}

void together(void* record, void (*act)(void**), unsigned long long needed) {
  current->site = __builtin_return_address(0), current->record = record, current->act = act, current->needed = needed;
  suspend(WITH_WARP);
}

const char* run(const Launch& given, void (*entry)(void**)) {
  if (given.shared_bytes > sizeof tl_host_shared) return "it needs more shared memory than the host's stand-in has";
  launch = &given, kernel = entry, failure = nullptr, idle_pauses = 0;
  unsigned long long started = 0, count = 1ull * given.blocks[0] * given.blocks[1] * given.blocks[2];
  std::list<Block> live;
  while (!failure && (started < count || !live.empty())) {
    if (started < count) live.push_back(make_block(started++));
    live.remove_if([](Block& block) {
      std::copy(block.shared.begin(), block.shared.end(), tl_host_shared);
      if (advance_block(block)) return true;
      block.shared.assign(tl_host_shared, tl_host_shared + block.shared.size());
      return false;
    });
    if (idle_pauses > MOST_IDLE_PAUSES) failure = "deadlock: its threads spin, and none gets any further";
  }
  spare_stacks.clear();
  fflush(stdout);
  return failure;
}

}  // namespace tl_host
