// The weights of `--compute int8`, from the stored codes: Q H, or for BACKWARD (Q / r)ᵀ H, rounded at each output's scale.
//
// It has gemm.cu's ring of panels and its decoders. The Hadamard matrix H stands where x would, and each step's sums
// are a result of their own. Memory is the limit.
#include "decode.cuh"
#include "load.cuh"

constexpr int LOADERS = WARPS - CONSUMER_WARPS;
static_assert(WEIGHT_STAGES % LOADERS == 0 && MOST_TOKENS == STEP);

// Its rows lie in such an order that each thread's 16 sums of an output are neighbours.
DEVICE void fill_hadamard() {
  for (int at = threadIdx.x; at < STEP * STEP / 2; at += 32 * CONSUMER_WARPS) {
    const int place = at / 32, row = place / 2 % 4 * 16 + place / 8 * 2 + place % 2;
    auto entry = [=](int column) { return __popc(row & column) % 2 ? -0.125f : 0.125f; };
    store_word(shared_base() + X + swizzled<128>(4 * at), make_pair(entry(at % 32 * 2), entry(at % 32 * 2 + 1)));
  }
  show_stores_to_tma();
}

// Blocks that run side by side take neighbouring panels, so that they write whole rows together.
template <class Work> DEVICE void for_each_panel(const Arguments& in, Work work) {
  const int stages = ceil_div(depth_of(in), STAGE_DEPTH), count = stages * ceil_div(width_of(in), OUTPUTS);
  Ring<WEIGHT_STAGES> ring;
#pragma unroll 1
  for (int index = blockIdx.x; index < count; index += gridDim.x, ring.advance()) {
    const int place = divide(index, stages);
    work(place * OUTPUTS, index - place * stages, ring);
  }
}

// One of a thread's two outputs. The scales were measured on weights that were rounded otherwise, so it must saturate.
DEVICE void store_rounded(signed char* to, const float* sums, float inverse_range) {
  alignas(16) u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    u32 codes[4];
#pragma unroll
    for (int j = 0; j < 4; j++) {  // Adding 1.5 · 2²³ leaves the nearest integer in the low bits.
      const float share = __saturatef(fmaf(sums[8 * i + j / 2 * 4 + j % 2], inverse_range, 0.5f));
      codes[j] = __float_as_int(fmaf(share, 254.f, 12582912.f - 127));
    }
    words[i] = __byte_perm(__byte_perm(codes[0], codes[1], 0x40), __byte_perm(codes[2], codes[3], 0x40), 0x5410);
  }
  *reinterpret_cast<float4*>(to) = *reinterpret_cast<float4*>(words);
}

DEVICE void round_panels(const Arguments& in) {
  const Decoder decoder;
  const int own_output = threadIdx.x / 128 * 64 + Decoder::output(threadIdx.x), depth = depth_of(in);
  for_each_panel(in, [&](int first_output, int stage, const Ring<WEIGHT_STAGES>& ring) {
    const int output = first_output + own_output;
    const bool wanted = output < width_of(in);
    float scales[2], sums[2][STEP / 2] = {};
    u32 weights[2][16];
    for (int i = 0; i < 2; i++) scales[i] = wanted ? in.output_scales[output + i] : 1;
    ring.wait_full(WEIGHTS_FULL);
#pragma unroll
    for (int step = 0; step < 2; step++) {
      const auto codes = decoder.fetch(ring.at(PANELS, PANEL_BYTES), ring.at(SCALES, SCALES_BYTES), step);
      Decoder::write(weights[step], decoder.look_up(codes));
    }
#pragma unroll
    for (int i = 0; i < STEP; i++) pin(sums[i % 2][i / 2]), pin(weights[i % 2][i / 4]);
    begin_mmas();
#pragma unroll
    for (int j = 0; j < 8; j++)
      mma<STEP, false>(sums[j % 2], weights[j % 2] + j / 2 * 4, describe_tile(shared_base() + X) + j / 2 * 2);
    commit_mmas();
    wait_for_mmas<0>();
    if (lane_index() == 0) arrive(ring.at(WEIGHTS_FREE));
#pragma unroll
    for (int i = 0; i < STEP; i++) pin(sums[i % 2][i / 2]);
#pragma unroll
    for (int i = 0; i < 2; i++)
#pragma unroll
      for (int step = 0; step < 2; step++)
        if (const int at = stage * STAGE_DEPTH + step * STEP + threadIdx.x % 4 * 16; wanted && at < depth)
          store_rounded(static_cast<signed char*>(in.y_rows) + u64(output + i) * depth + at, sums[step] + 2 * i,
                        __fdividef(1.f / 254, scales[i]));
  });
}

KERNEL(32 * WARPS, 1) void round_weights(const __grid_constant__ Arguments in) {
  const int warp = uniform(threadIdx.x / 32), loader = warp - CONSUMER_WARPS;
  if (warp == 0 && elected()) init_barriers();
  if (loader == 0 && elected()) prefetch_map(in.codes);
  __syncthreads();
  if (loader < 0) fill_hadamard(), fill_table(in);
  wait_for_previous_kernel();
  if (loader < 0) return round_panels(in);
  for_each_panel(in, [&](int first_output, int stage, const Ring<WEIGHT_STAGES>& ring) {
    Tile tile = {};
    tile.first_output = first_output;
    if (ring.stage % LOADERS == loader) load_panel(in, tile, stage, ring);
  });
}
