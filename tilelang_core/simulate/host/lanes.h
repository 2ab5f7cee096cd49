// What a plugin's prelude uses to say what its language's built-ins do. It includes nothing, so it takes no names.
#pragma once

// Whatever calls `together` must be inlined into the kernel: the place of the call tells instructions apart.
#define TL_HOST_INLINE inline __attribute__((always_inline))

// The running block's shared memory. Every byte starts as 0xFF, which makes floats NaN.
extern "C" char tl_host_shared[];

namespace tl_host {

struct Place {
  unsigned thread[3], threads[3], block[3], blocks[3];
  unsigned flat_thread, warp, lane;
};
const Place& here();

// Waits for every thread of the block that has not returned.
void barrier();

// Lets all other threads run. Call it wherever a thread may be spinning.
void pause();

// Ends the launch with a SimulationError.
[[noreturn]] void fail(const char* cause);

// A warp-wide instruction. Once the lanes in `needed` (a bit for each) are here too, or cannot come, `act` runs once
// with each lane's record, or null for a lane that is absent. `act` may itself be null.
void together(void* record, void (*act)(void** records), unsigned long long needed);

// Lane `source`'s value, or `otherwise` if that lane is absent.
template <class T> TL_HOST_INLINE T shuffle(T value, unsigned source, T otherwise) {
  struct Record { T value, result; unsigned source; } own = {value, otherwise, source};
  together(&own, [](void** records) {
    Record** lanes = (Record**)records;
    for (int lane = 0; lane < 64; ++lane)
      if (lanes[lane] && lanes[lanes[lane]->source]) lanes[lane]->result = lanes[lanes[lane]->source]->value;
  }, 1ull << source);
  return own.result;
}

// A bit for each lane that is here with a condition that holds.
TL_HOST_INLINE unsigned long long ballot(bool holds) {
  unsigned long long own = holds;
  together(&own, [](void** records) {
    unsigned long long **lanes = (unsigned long long**)records, all = 0;
    for (int lane = 0; lane < 64; ++lane) all |= lanes[lane] ? *lanes[lane] << lane : 0;
    for (int lane = 0; lane < 64; ++lane) if (lanes[lane]) *lanes[lane] = all;
  }, 0);
  return own;
}

// A kernel's argument, as whatever type its parameter has.
struct Argument {
  void* bytes;
  template <class T> operator T&() const { return *(T*)bytes; }
};

struct Launch {
  unsigned blocks[3], threads[3], warp_size, shared_bytes;
  void** arguments;
};

// Returns null, or the cause of a failure.
const char* run(const Launch& launch, void (*kernel)(void** arguments));

}  // namespace tl_host
