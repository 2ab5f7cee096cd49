// Prints what CuTe computes on the host, one JSON object to a line, for test_against_cute.py.
#include <cstdio>
#include <string>
#include <vector>

#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/mma_traits_sm120.hpp>

using namespace cute;
using Figures = std::vector<unsigned long long>;
constexpr auto K = UMMA::Major::K, MN = UMMA::Major::MN;

void show(const std::string& name, const Figures& figures) {
  printf("\n{\"%s\": [", name.c_str());
  for (size_t i = 0; i < figures.size(); ++i) printf(i ? ", %llu" : "%llu", figures[i]);
  printf("]}\n");
}

// A function of two coordinates, with the second one fastest.
template <class Function> void table(const std::string& name, int rows, int columns, Function function) {
  Figures figures;
  for (int row = 0; row < rows; ++row)
    for (int column = 0; column < columns; ++column) figures.push_back(function(row, column));
  show(name, figures);
}

template <class Layout> void table(const std::string& name, Layout layout) {
  table(name, size<0>(layout), size<1>(layout), layout);
}

// A tile of B: where its elements lie, and its descriptors for each step of 32 bytes along K.
template <UMMA::Major MAJOR, class Atom, int N, int DEPTH, class Element = half_t> void operand() {
  constexpr int STEP = 32 / sizeof(Element);
  alignas(1024) static Element memory[N * DEPTH];
  auto panels = conditional_t<MAJOR == K, Step<_1, _2>, Step<_2, _1>>{};
  auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(Atom{}, Shape<Int<N>, Int<DEPTH>>{}, panels));
  auto name = std::string(MAJOR == K ? "K " : "MN ") + std::to_string(N) + " " + std::to_string(DEPTH);
  name += sizeof(Element) == 1 ? " float8_e4m3fn" : " float16";
  table("tile " + name, N, DEPTH, [&](int n, int k) { return &tile(n, k) - memory; });
  Figures hopper, blackwell;
  for (int step = 0; step < DEPTH / STEP; ++step) {
    auto part = local_tile(tile, Shape<Int<N>, Int<STEP>>{}, make_coord(0, step));
    // The host has no shared addresses, so CuTe complains and leaves that field 0.
    unsigned start = tile.layout()(0, STEP * step) * sizeof(Element) / 16;
    hopper.push_back(GMMA::make_gmma_desc<MAJOR == K ? GMMA::Major::K : GMMA::Major::MN>(part).desc_ + start);
    blackwell.push_back(UMMA::make_umma_desc<MAJOR>(part).desc_ + start);
  }
  show("sm_90a " + name, hopper);
  show("sm_100a " + name, blackwell);
}

template <class A, class B, class C> void instructions(const std::string& types) {
  show("instruction " + types, {UMMA::make_instr_desc<A, B, C, 128, 256, K, K>().desc_,
                                UMMA::make_instr_desc<A, B, C, 64, 48, MN, K>().desc_,
                                UMMA::make_instr_desc<A, B, C, 128, 16, K, MN>().desc_,
                                UMMA::make_instr_desc<A, B, C, 256, 96, K, K>().desc_});
}

template <class A, class B, class Scale, UMMA::Major OF_B = K> void scaled_instructions(const std::string& types) {
  show("scaled " + types, {UMMA::make_instr_desc_block_scaled<A, B, float, Scale, 128, 48, K, K>().desc_,
                           UMMA::make_instr_desc_block_scaled<A, B, float, Scale, 256, 256, K, OF_B>().desc_});
}

// For each line and each of its eight scales, the address of its byte in the first quarter of the lanes.
template <int LINES> void scales() {
  using Fragment = UMMA::tmem_sf_frg<float_ue4m3_t, 16, 1, false, UMMA::TmemAllocMode::ScaleFactorDuplicated4by1>;
  auto bytes = Fragment::make(Shape<Shape<Int<LINES>, Shape<_16, _4>>, _1, _2>{}).layout();
  table("scales " + std::to_string(LINES), LINES, 8, [&](int line, int number) {
    return bytes(make_coord(make_coord(line, make_coord(0, number % 4)), 0, number / 4));
  });
}

template <int M> void accumulator() {
  auto mma = make_tiled_mma(SM100_MMA_F16BF16_SS<half_t, half_t, float, M, 32, K, K>{});
  auto cells = mma.make_fragment_C(partition_shape_C(mma, Shape<Int<M>, _32>{})).layout();
  table("accumulator " + std::to_string(M), M, 32, [&](int m, int n) { return cells(m + M * n); });
}

// For each lane and register, the address of its cell.
template <class Operation> void tensor_move(const std::string& name) {
  using Traits = Copy_Traits<Operation>;
  typename Traits::DstLayout bits;
  table(name, 32, size<1>(bits) / 32, [&](int lane, int r) { return typename Traits::ValID{}(bits(lane, 32 * r)) / 32; });
}

template <class Operation> void scaled(const std::string& name) {
  using Traits = MMA_Traits<Operation>;
  table(name + " a", typename Traits::ALayout{});
  table(name + " b", typename Traits::BLayout{});
  table(name + " scales_a", typename Traits::SFALayout{});
  table(name + " scales_b", typename Traits::SFBLayout{});
}

int main() {
  operand<K, GMMA::Layout_K_SW128_Atom<half_t>, 32, 128>();
  operand<K, GMMA::Layout_K_SW64_Atom<half_t>, 32, 96>();
  operand<K, GMMA::Layout_K_SW32_Atom<half_t>, 32, 48>();
  operand<MN, GMMA::Layout_MN_SW128_Atom<half_t>, 128, 32>();
  operand<MN, GMMA::Layout_MN_SW64_Atom<half_t>, 96, 32>();
  operand<MN, GMMA::Layout_MN_SW32_Atom<half_t>, 48, 32>();
  operand<MN, GMMA::Layout_MN_SW128_Atom<float_e4m3_t>, 256, 64, float_e4m3_t>();
  operand<MN, GMMA::Layout_MN_SW64_Atom<float_e4m3_t>, 192, 64, float_e4m3_t>();

  instructions<half_t, half_t, float>("float16 float16 float32");
  instructions<bfloat16_t, bfloat16_t, float>("bfloat16 bfloat16 float32");
  instructions<tfloat32_t, tfloat32_t, float>("float32 float32 float32");
  instructions<float_e4m3_t, float_e5m2_t, float>("float8_e4m3fn float8_e5m2 float32");
  instructions<int8_t, int8_t, int32_t>("int8 int8 int32");
  instructions<uint8_t, uint8_t, int32_t>("uint8 uint8 int32");

  scaled_instructions<float_e4m3_t, float_e5m2_t, float_ue8m0_t, MN>("float8_e4m3fn float8_e5m2 float8_e8m0fnu");
  scaled_instructions<float_e2m1_t, float_e2m1_t, float_ue8m0_t>("uint8 uint8 float8_e8m0fnu");
  scaled_instructions<float_e2m1_t, float_e2m1_t, float_ue4m3_t>("uint8 uint8 float8_e4m3fn");

  scales<128>();
  scales<256>();
  accumulator<128>();
  accumulator<64>();
  tensor_move<SM100_TMEM_LOAD_16dp256b2x>("16x256b.x2");
  tensor_move<SM100_TMEM_LOAD_16dp128b2x>("16x128b.x2");

  using namespace SM120::BLOCKSCALED;
  scaled<SM120_16x8x32_TN_VS<float_e4m3_t, float_e4m3_t, float, float_ue8m0_t, 32>>("mxfp8");
  scaled<SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue8m0_t, 32>>("mxfp4");
  scaled<SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>>("nvfp4");
}
