// The fused low-bit GEMM: y = x Qᵀ + shrunk Bᵀ, or for BACKWARD x Q + shrunk A, straight from the stored codes.
//
//                 codes, scales ──ring──▶ decode ──▶ [64 outputs, 64 deep] ╮
//                                                                          ├ wgmma ──▶ sums ──x's ring──▶ y
//     x, and then LoRA's shrunk ──ring─────────────▶ [tokens, 64 deep]     ╯
//
// It computes yᵀ, because only the tensor cores' left operand can come from registers. A warpgroup decodes its next
// step while they multiply the last. LoRA is a few more steps of depth.
//
// `--compute int8` uses the same rings and tiles, for operands that other kernels have rounded.
#include "decode.cuh"
#include "load.cuh"

class Consumer {
 public:
  DEVICE explicit Consumer(const Arguments& in) : in(in) {}

  DEVICE void run() {
    while (queue.has_more()) compute_in_smallest<TILE_SIZES>(queue.front().tokens);
  }

 private:
  const Arguments& in;
  const Decoder decoder;
  TileQueue queue;
  Ring<X_STAGES> x;
  Ring<WEIGHT_STAGES> panels;

  template <int TOKENS, int... LARGER> DEVICE void compute_in_smallest(int tokens) {
    if constexpr (sizeof...(LARGER) == 0) compute<TOKENS>();
    else if (tokens <= TOKENS) compute<TOKENS>();
    else compute_in_smallest<LARGER...>(tokens);
  }

  template <int TOKENS> DEVICE void compute() {
    Tile tile = queue.front();
    float sums[TOKENS / 2] = {};  // sums[4j + 2i + e] is the output i of the token 8j + 2t + e
    u32 weights[2][16];
    IntegerScales<INT8 ? TOKENS : 32> scales;
    if (INT8) scales.fetch(in, tile);
    LoraOperand lora;
    lora.fetch(in, tile, tile.first_rank);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) pin(sums[i]);
    // No wgmma runs on from one round of a loop into the next, and the other warpgroups fill that gap. Otherwise ptxas
    // sets its operands' registers aside for the whole kernel, once for each size of tile, and then runs out.
    //
    // Shared memory answers slowly while wgmma reads it, so each step's codes and barriers are asked for a step ahead.
    // After the tile's last stage that decodes whatever lies there, to no effect.
    //
    // A wgmma holds its warp up, and lookups fill that time if they need not wait for the registers of `weights`.
    constexpr bool EARLY = !BACKWARD || TOKENS <= 64;  // Backward's large tiles have no others to spare.
    panels.wait_full(WEIGHTS_FULL);
    Decoder::Codes codes = fetch(0);
    bool x_is_there = x.is_full(X_FULL);
    Decoder::write(weights[0], decoder.look_up(codes));
    codes = fetch(1);
#pragma unroll 1
    for (int left = tile.end_stage - tile.first_stage; left > 0; left--) {
      const u32 panel = panels.at(WEIGHTS_FREE);
      panels.advance();
      const bool panel_is_there = panels.is_full(WEIGHTS_FULL) || left == 1;
      const u32 first = multiply<TOKENS, 4, INT8>(sums, weights[0], x_is_there);
      Decoder::Values values = decoder.look_up(codes);
      x_is_there = x.is_full(X_FULL);
      if (!panel_is_there) panels.wait_full(WEIGHTS_FULL);
      codes = fetch(0);
      Decoder::write(weights[1], values);
      const u32 second = multiply<TOKENS, 4, INT8>(sums, weights[1], x_is_there);
      if (EARLY) values = decoder.look_up(codes);
      x_is_there = x.is_full(X_FULL);
      if (lane_index() == 0) arrive(panel);
      if (EARLY) codes = fetch(1);
      finish<1>(first);
      if (!EARLY) values = decoder.look_up(codes), codes = fetch(1);
      Decoder::write(weights[0], values);
      finish<0>(second);
    }
    if (INT8) scales.apply(sums);
    tile = queue.pop();
#pragma unroll 1
    for (int rank = tile.first_rank; rank < tile.end_rank; rank += LORA_STEP) {
      lora.arrange(weights[0]);
      const u32 stage = multiply<TOKENS, LORA_MMAS, false>(sums, weights[0], false);
      if (rank + LORA_STEP < tile.end_rank) lora.fetch(in, tile, rank + LORA_STEP);
      finish<0>(stage);
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) pin(sums[i]);
    if (!GROUPED && !tile.stores) return hand_on<TOKENS>(sums);
    if (!GROUPED && tile.peers) add_from_peers<TOKENS>(sums, tile.peers);
    stage_output<TOKENS>(sums);
  }

  DEVICE Decoder::Codes fetch(int step) const {
    return decoder.fetch(panels.at(PANELS, PANEL_BYTES), panels.at(SCALES, SCALES_BYTES), step);
  }

  // Starts one step, and returns the barrier that frees its stage of x.
  template <int TOKENS, int MMAS, bool IN_INT8> DEVICE u32 multiply(float* sums, u32* weights, bool x_is_there) {
#pragma unroll
    for (int i = 0; i < 4 * MMAS; i++) pin(weights[i]);
    if (!x_is_there) x.wait_full(X_FULL);
    const u64 operand = describe_tile(x.at(X, X_BYTES));
    begin_mmas();
#pragma unroll
    for (int j = 0; j < MMAS; j++) mma<TOKENS, IN_INT8>(sums, weights + 4 * j, operand + 2 * j);
    commit_mmas();
    const u32 barrier = x.at(X_FREE);
    x.advance();
    return barrier;
  }

  template <int LATER_STEPS> DEVICE void finish(u32 barrier) const {
    wait_for_mmas<LATER_STEPS>();
    if (CLUSTER == 1 && lane_index() == 0) arrive(barrier);
    if (CLUSTER > 1 && lane_index() < CLUSTER) arrive_in(lane_index(), barrier);
  }

  template <int TOKENS> DEVICE void stage_output(const float* sums) {
    const u32 thread = fresh_thread_index();
    Ring<X_STAGES> own = x;
#pragma unroll
    for (int other = 0; other < WARPGROUPS; other++, x.advance())
      if (other == thread / 128) own = x;
    own.wait_full(X_FULL);
#pragma unroll
    for (int e = 0; e < 2; e++) {
      const u32 to = own.at(X, X_BYTES) + swizzled<128>((thread % 4 * 2 + e) * 128 + 2 * Decoder::output(thread));
#pragma unroll
      for (int j = 0; j < TOKENS / 8; j++) store_word(to + j * 1024, make_pair(sums[4 * j + e], sums[4 * j + 2 + e]));
    }
    show_stores_to_tma();
    __syncwarp();
    if (lane_index() == 0) arrive(own.at(X_STAGED));
  }

  // Where several workers share a tile's depth, each warp passes its sums to its counterpart in the last of them.
  DEVICE u32 slot(int peer) const { return (blockIdx.x - peer * CLUSTER) * CONSUMER_WARPS + fresh_thread_index() / 32; }
  DEVICE u32* flag(int peer) const { return in.counters + 2 + slot(peer); }
  DEVICE float4* partial_sums(int peer) const {
    return reinterpret_cast<float4*>(in.partial_sums) + slot(peer) * 4 * in.tile_tokens + fresh_thread_index() % 32;
  }

  template <int TOKENS> DEVICE void hand_on(const float* sums) const {
    float4* to = partial_sums(0);
#pragma unroll
    for (int j = 0; j < TOKENS / 8; j++)
      __stcg(to + 32 * j, make_float4(sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]));
    __syncwarp();
    if (lane_index() == 0) raise_flag(flag(0));
  }

  template <int TOKENS> DEVICE void add_from_peers(float* sums, int peers) const {
    u32* const raised = flag(min(lane_index() + 1, peers));
    while (!__all_sync(~0u, read_flag(raised))) {}
    *raised = 0;
    __syncwarp();
    constexpr int AT_ONCE = TOKENS <= 32 ? 64 / TOKENS : 1;  // Few sums would leave the loads too few to overlap.
#pragma unroll 1
    for (int first = 1; first <= peers; first += AT_ONCE)
#pragma unroll
      for (int j = 0; j < AT_ONCE * TOKENS / 8; j++) {
        const int peer = first + j / (TOKENS / 8), at = j % (TOKENS / 8);
        const float4 four = AT_ONCE == 1 || peer <= peers ? __ldcg(partial_sums(peer) + 32 * at) : float4{};
        sums[4 * at] += four.x, sums[4 * at + 1] += four.y, sums[4 * at + 2] += four.z, sums[4 * at + 3] += four.w;
      }
  }
};

KERNEL(32 * WARPS, CLUSTER) void lowbit_gemm(const __grid_constant__ Arguments in) {
  const int warp = uniform(threadIdx.x / 32), producer = warp - CONSUMER_WARPS;
  if (warp == 0 && elected()) init_barriers();
  if (producer == 0 && elected()) prefetch_map(in.codes), prefetch_map(in.x), prefetch_map(in.y);
  if (CLUSTER > 1) sync_cluster();
  else __syncthreads();
  if (producer < 0) {
    take_registers<CONSUMER_REGISTERS>();
    fill_table(in);
    wait_for_previous_kernel();
    Consumer(in).run();
  } else {
    give_registers<PRODUCER_REGISTERS>();
    if (producer > 0) wait_for_previous_kernel();
    if (producer == 0) Scheduler(in).run();
    else if (producer <= WEIGHT_WARPS) load_weights(in, producer - 1);
    else load_x(in);
  }
  if (CLUSTER > 1) sync_cluster();  // The other block may still write here.
}
