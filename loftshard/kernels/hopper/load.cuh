// The warps that fill the two rings: x and LoRA's shrunk x in one, and codes with their scales in the other.
#pragma once
#include "schedule.cuh"

// The blocks of a cluster have the same tokens. Each loads every other box, for both.
// A tile's last box may reach into the next tile, whose sums are then left out of the store.
DEVICE void load_steps(Ring<X_STAGES>& ring, const Tile& tile, const TensorMap& map, int first, int end, int step) {
#pragma unroll 1
  for (int k = first; k < end; k += step, ring.advance()) {
    const u32 full = ring.at(X_FULL);
    ring.wait_free(X_FREE);
    if (elected()) {
      arrive_and_expect(full, ceil_div(tile.tokens, BOX) * BOX * 128);
#pragma unroll 1
      for (int row = blockIdx.x % CLUSTER * BOX; row < tile.tokens; row += CLUSTER * BOX) {
        const u32 to = ring.at(X, X_BYTES) + row * 128;
        if (CLUSTER == 1) load_box(to, map, k, tile.first_token + row, full);
        else multicast_box(to, map, k, tile.first_token + row, full, (1 << CLUSTER) - 1);
      }
    }
    __syncwarp();
  }
}

DEVICE void load_x(const Arguments& in) {
  TileQueue queue;
  Ring<X_STAGES> ring;
  while (queue.has_more()) {
    const Tile tile = queue.pop();
    load_steps(ring, tile, in.x, tile.first_stage * STAGE_DEPTH, tile.end_stage * STAGE_DEPTH, STEP);
    load_steps(ring, tile, in.shrunk, tile.first_rank, tile.end_rank, LORA_STEP);
#pragma unroll 1
    for (int group = 0; group < WARPGROUPS && tile.stores; group++, ring.advance()) {  // empty stages for the output
      ring.wait_free(X_FREE);
      __syncwarp();
      if (elected()) arrive(ring.at(X_FULL));
    }
  }
}

// Where a scale lies in its stage: so that a consumer finds its own side by side.
DEVICE u32 scale_offset(int row, int block) {
  if (!BACKWARD) return 2 * (block * PANEL_ROWS + row);
  return block * 256 + row / 64 * 128 + row / 2 % 4 * 32 + row / 8 % 8 * 4 + row % 2 * 2;
}

// Outside the matrix the scales are zero, and there the codes may be anything.
DEVICE void load_panel(const Arguments& in, const Tile& tile, int stage, const Ring<WEIGHT_STAGES>& ring) {
  constexpr int ROWS_AT_ONCE = 32 / PANEL_BLOCKS, ROUNDS = PANEL_ROWS / ROWS_AT_ONCE;
  const int row = lane_index() / PANEL_BLOCKS, block = lane_index() % PANEL_BLOCKS;
  const int first_row = BACKWARD ? stage * STAGE_DEPTH : tile.first_output;
  const int first_block = BACKWARD ? tile.first_output / 64 : 2 * stage;
  const int stacked_row = tile.expert * in.rows + first_row;
  ring.wait_free(WEIGHTS_FREE);
  if (elected()) {  // first, so that the codes and the scales are on their way together
    const u32 panel = ring.at(PANELS, PANEL_BYTES), full = ring.at(WEIGHTS_FULL);
    expect(full, PANEL_BYTES);
    load_box(panel, in.codes, first_block * (CODES_PITCH / PANEL_BLOCKS), stacked_row, full);
    if (BITS == 3) load_box(panel + CODES_BYTES, in.high_bits, first_block * 8, stacked_row, full);
  }
  const u32 first = u32(stacked_row + row) * in.blocks + first_block + block;
  float scales[ROUNDS] = {};
  int levels[ROUNDS] = {};
  u32 sizes[ROUNDS] = {};
  const auto read = [&](int rows_left) {
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) {
      const u64 below = u64(u32(in.blocks)) * u32(i * ROWS_AT_ONCE);
      if (i * ROWS_AT_ONCE >= rows_left) continue;
      if (INT8_SCALES) levels[i] = (static_cast<const signed char*>(in.block_scales) + first)[below];
      scales[i] = INT8_SCALES ? in.row_scales[stacked_row + row + i * ROWS_AT_ONCE]
                              : (static_cast<const float*>(in.block_scales) + first)[below];
      if (ROUNDING && BACKWARD) sizes[i] = in.row_sizes[first_row + row + i * ROWS_AT_ONCE];
    }
  };
  // With few tokens this warp's instructions count, and a whole panel takes far fewer.
  if (first_row + PANEL_ROWS <= in.rows && first_block + PANEL_BLOCKS <= in.blocks) read(PANEL_ROWS);
  else read(first_block + block < in.blocks ? in.rows - first_row - row : 0);
  const u32 to = ring.at(SCALES, SCALES_BYTES) + scale_offset(row, block);
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    const float level = levels[i], scale = INT8_SCALES ? scales[i] * (level * fabsf(level)) : scales[i];
    const float inverse_size = __int_as_float((0x7f00 - sizes[i]) << 16);  // r is a power of two, in bf16.
    store_half(to + scale_offset(i * ROWS_AT_ONCE, 0), make_pair(ROUNDING && BACKWARD ? scale * inverse_size : scale, 0));
  }
  __syncwarp();
  if (lane_index() == 0) arrive(ring.at(WEIGHTS_FULL));
}

DEVICE void load_integers(const Arguments& in, const Tile& tile, int stage, const Ring<WEIGHT_STAGES>& ring) {
  const u32 panel = ring.at(PANELS, PANEL_BYTES), full = ring.at(WEIGHTS_FULL);
  ring.wait_free(WEIGHTS_FREE);
  __syncwarp();
  if (elected()) {
    arrive_and_expect(full, PANEL_BYTES);
    for (int step = 0; step < 2; step++)
      load_box(panel + step * CODES_BYTES, in.codes, stage * STAGE_DEPTH + step * STEP, tile.first_output, full);
  }
}

// The warps take turns, a stage each, so that one's wait for the scales does not hold up the next stage.
DEVICE void load_weights(const Arguments& in, int warp) {
  TileQueue queue;
  Ring<WEIGHT_STAGES> ring;
  for (int turn = 0; queue.has_more();) {
    const Tile tile = queue.pop();
    for (int stage = tile.first_stage; stage < tile.end_stage; stage++, ring.advance(), turn = (turn + 1) % WEIGHT_WARPS)
      if (turn == warp) INT8 ? load_integers(in, tile, stage, ring) : load_panel(in, tile, stage, ring);
  }
}
