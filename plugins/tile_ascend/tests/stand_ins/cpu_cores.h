// What Huawei's CPU simulator leaves to its user: a thread for each core, and the flags between them.
#include <cstdint>
#include <pto/pto-inst.hpp>

#include <semaphore>
#include <thread>
#include <vector>

namespace stand_in {
struct Block {
  struct Flag : std::counting_semaphore<> {
    Flag() : std::counting_semaphore<>(0) {}
  } to_vector[2][16], to_cube[2][16];
};
inline thread_local Block* block;
inline thread_local bool is_cube;

template <class Kernel> auto launch(Kernel kernel, int blocks, std::nullptr_t, void* stream) {
  return [=](auto... arguments) {
    ++*(int*)stream;
    for (int index = 0; index < blocks; ++index) {
      Block shared;
      std::vector<std::jthread> cores;
      for (int core = 0; core < 3; ++core)
        cores.emplace_back([&, core] {
          block = &shared, is_cube = core == 2;
          pto::cpu_sim::set_execution_context(index, core % 2, 2);
          kernel(arguments...);
        });
    }
  };
}
}  // namespace stand_in

inline void set_ffts_base_addr(uint64_t address) { assert(address == 0xff75); }

inline void ffts_cross_core_sync(pipe_t, int message) {
  assert((message & 255) == 1 + 16 * 2);
  if (stand_in::is_cube)
    for (auto& flags : stand_in::block->to_vector) flags[message >> 8].release();
  else
    stand_in::block->to_cube[get_subblockid()][message >> 8].release();
}

inline void wait_flag_dev(int id) {
  if (stand_in::is_cube)
    for (auto& flags : stand_in::block->to_cube) flags[id].acquire();
  else
    stand_in::block->to_vector[get_subblockid()][id].acquire();
}

// This release of the simulator cannot narrow an accumulator as it stores it. So it stores floats, and we narrow them.
namespace pto {
template <class Tile, class Tensor, AtomicType atomic>
  requires(sizeof(typename Tile::DType) > sizeof(typename Tensor::DType))
void TSTORE_IMPL(Tensor& tensor, Tile& tile) {
  int rows = tensor.GetShape(GlobalTensorDim::DIM_3), columns = tensor.GetShape(GlobalTensorDim::DIM_4);
  std::vector<float> wide(rows * columns);
  GlobalTensor<float, Shape<1, 1, 1, DYNAMIC, DYNAMIC>, Stride<1, 1, 1, DYNAMIC, 1>> dense(wide.data(), {rows, columns}, {columns});
  TSTORE_IMPL<Tile, decltype(dense), atomic>(dense, tile);
  for (int at = 0; at < rows * columns; ++at)
    tensor.data()[at / columns * tensor.GetStride(GlobalTensorDim::DIM_3) + at % columns] = wide[at];
}
}  // namespace pto
