// The kernel's arguments, its warps, and what lies where in shared memory. config.py defines the macros.
#pragma once
#include "ptx.cuh"

// kernel.py packs these in the same order.
struct Arguments {
  TensorMap x, y, shrunk;
  TensorMap codes, high_bits;  // The second is the plane of a 3-bit code's last bit.
  const void* block_scales;
  const float* row_scales;
  const u32* table;    // the pair of values for each pair of codes
  const u16* factor;   // B [rows, lora_rank] for forward, and A [lora_depth, columns] for backward
  const int* bounds;   // GROUPED: expert e has the tokens from bounds[e] up to bounds[e + 1]
  void* y_rows;
  float* partial_sums;
  u32* counters;  // zero between launches: the next tile, the finished workers, and a flag for each warp
  const float *token_scales, *output_scales;  // of integers
  const u16* row_sizes;                       // r, in round.cu
  int rows, columns, blocks, experts;
  int lora_rank, lora_depth, second_part, third_part;  // Joined matrices have a rank each, and start at these rows.
  int tokens, across, tile_tokens, shared_tiles, sharers;  // not GROUPED: see plan.py
};

// One block's piece of work. The depth is counted in stages, and the piece that has the last one stores the sums.
struct Tile {
  int tokens, first_token, first_output, expert;  // No tokens: there is no more work.
  int first_stage, end_stage, first_rank, end_rank;
  int stores, peers;  // the number of earlier workers that hand it their sums
  int unused[2];
};

// For `--compute int8`, x and the weights come as integers, and the weights have a row for each output.
constexpr bool INT8 = BITS == 8;
constexpr int STEP = INT8 ? 128 : 64;  // the depth of one stage of x, which is also one block of scales
constexpr int STAGE_DEPTH = 2 * STEP;  // the depth of one stage of weights
constexpr int LORA_STEP = 16 * LORA_MMAS;
constexpr int WARPGROUPS = 2, OUTPUTS = 64 * WARPGROUPS;
constexpr int CONSUMER_REGISTERS = 232, PRODUCER_REGISTERS = 40;

// The consumers come first, then the scheduler, the loaders of weights and the loader of x.
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, WEIGHT_WARPS = 2, WARPS = CONSUMER_WARPS + WEIGHT_WARPS + 2;

// A stage of weights is a square panel of the stored matrix. Forward's depth runs along its rows, and backward's across.
constexpr int PANEL_ROWS = 128, PANEL_BLOCKS = 2;
constexpr int CODES_PITCH = INT8 ? STEP : BITS == 4 ? 64 : 32, HIGH_PITCH = PANEL_BLOCKS * 8;
constexpr int CODES_BYTES = PANEL_ROWS * CODES_PITCH, PANEL_BYTES = PANEL_ROWS * STAGE_DEPTH * BITS / 8;
constexpr int SCALES_BYTES = INT8 ? 0 : PANEL_ROWS * PANEL_BLOCKS * 2, X_BYTES = MOST_TOKENS * 128;
constexpr int TABLE_PAIRS = INT8 ? 0 : 1 << 2 * BITS, QUEUED_TILES = 2, MAILBOXES = 4;

enum Offset : u32 {
  X = 0,
  PANELS = X + X_STAGES * X_BYTES,
  SCALES = PANELS + WEIGHT_STAGES * PANEL_BYTES,
  TABLE = SCALES + WEIGHT_STAGES * SCALES_BYTES,  // a copy for each lane, so that no two meet in a bank
  TILES = TABLE + TABLE_PAIRS * 128,
  MAIL = TILES + QUEUED_TILES * sizeof(Tile),
  X_FULL = MAIL + MAILBOXES * 4,
  X_FREE = X_FULL + 8 * X_STAGES,
  X_STAGED = X_FREE + 8 * X_STAGES,  // The stage holds a warpgroup's output.
  WEIGHTS_FULL = X_STAGED + 8 * X_STAGES,
  WEIGHTS_FREE = WEIGHTS_FULL + 8 * WEIGHT_STAGES,
  TILE_FULL = WEIGHTS_FREE + 8 * WEIGHT_STAGES,
  TILE_FREE = TILE_FULL + 8 * QUEUED_TILES,
  MAIL_FULL = TILE_FREE + 8 * QUEUED_TILES,
  END = MAIL_FULL + 8 * MAILBOXES,
};
static_assert(END <= SHARED_BYTES && SHARED_BYTES <= 227 * 1024);
static_assert(X_STAGES > WARPGROUPS && WEIGHT_STAGES >= WEIGHT_WARPS);
static_assert(CLUSTER == 1 || CLUSTER == 2);

DEVICE int lane_index() { return threadIdx.x % 32; }
// Keeps the compiler from working out addresses before the main loop, which has no registers to hold them.
DEVICE u32 fresh_thread_index() {
  u32 thread = threadIdx.x;
  pin(thread);
  return thread;
}
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }  // so that the compiler knows it to be
DEVICE int ceil_div(u32 value, u32 divisor) { return (value + divisor - 1) / divisor; }
DEVICE int depth_of(const Arguments& in) { return BACKWARD ? in.rows : in.columns; }
DEVICE int width_of(const Arguments& in) { return BACKWARD ? in.columns : in.rows; }
DEVICE int part_of(const Arguments& in, int row) { return (row >= in.second_part) + (row >= in.third_part); }

// Where TMA puts a byte of a box whose rows have PITCH bytes.
template <int PITCH> DEVICE u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & (PITCH - 16)); }

// A place in a ring of stages. A barrier's phase flips with each lap.
template <int STAGES> struct Ring {
  u32 stage = 0, phase = 0;

  DEVICE u32 at(u32 offset, u32 bytes = 8) const { return shared_base() + offset + stage * bytes; }
  DEVICE void wait_full(u32 barriers) const { wait(at(barriers), phase); }
  DEVICE bool is_full(u32 barriers) const { return is_over(at(barriers), phase); }
  DEVICE void wait_free(u32 barriers) const { wait(at(barriers), phase ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

DEVICE void init_barriers() {
  auto init = [](u32 barriers, int count, int arrivals) {
    for (int i = 0; i < count; i++) init_barrier(shared_base() + barriers + 8 * i, arrivals);
  };
  init(X_FULL, X_STAGES, 1);
  init(X_FREE, X_STAGES, CONSUMER_WARPS * CLUSTER);
  init(X_STAGED, X_STAGES, 4);
  init(WEIGHTS_FULL, WEIGHT_STAGES, 1);
  init(WEIGHTS_FREE, WEIGHT_STAGES, CONSUMER_WARPS);
  init(TILE_FULL, QUEUED_TILES, 1);
  init(TILE_FREE, QUEUED_TILES, WARPS - 1);
  init(MAIL_FULL, MAILBOXES, 1);
  publish_barriers();
}
