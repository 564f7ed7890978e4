// The scheduler's warp: it finds each tile, tells the other warps, and stores the tile's output.
//
// A worker is a cluster. Its first work is fixed, and later tiles come from a counter. So unequal experts balance
// out, and so do multiprocessors that NCCL holds.
#pragma once
#include "layout.cuh"

constexpr int BAND = 4;  // This many tiles of tokens run side by side, and share weights in the cache.
constexpr int GRAIN = 16;  // of the sizes of an expert's tiles

// Nothing runs until the first tile is known, and this takes a quarter of the time of an integer division.
// It is exact for a quotient below a million, however the float one is rounded.
DEVICE int divide(int value, int divisor) {
  const int guess = __fdividef(value, divisor), rest = value - guess * divisor;
  return guess + (rest >= divisor) - (rest < 0);
}

// How the other warps get their tiles. A tile can be read again until it is popped, which spares registers.
struct TileQueue {
  Ring<QUEUED_TILES> ring;

  DEVICE bool has_more() const {
    ring.wait_full(TILE_FULL);
    return load_word(ring.at(TILES, sizeof(Tile)));
  }
  DEVICE Tile front() const {
    Tile tile;
#pragma unroll
    for (int i = 0; i < sizeof(Tile) / 4; i += 4)
      load_4_words(reinterpret_cast<u32*>(&tile) + i, ring.at(TILES, sizeof(Tile)) + 4 * i);
    return tile;
  }
  DEVICE Tile pop() {
    const Tile tile = front();
    __syncwarp();
    if (lane_index() == 0) arrive(ring.at(TILE_FREE));
    ring.advance();
    return tile;
  }
};

class Scheduler {
 public:
  DEVICE explicit Scheduler(const Arguments& in)
      : in(in), worker(blockIdx.x / CLUSTER), workers(gridDim.x / CLUSTER),
        stages(ceil_div(depth_of(in), STAGE_DEPTH)), down(ceil_div(width_of(in), OUTPUTS * CLUSTER)) {
    if (worker < in.sharers) {
      share_begin = divide(worker * in.shared_tiles * stages, in.sharers);
      share_end = divide((worker + 1) * in.shared_tiles * stages, in.sharers);
    }
  }

  DEVICE void run() {
    Tile tile = {};
    if (GROUPED) wait_for_previous_kernel();
    for (bool first = true; first || tile.tokens; first = false) {
      const Tile following = next();
      announce(following);
      if (first && !GROUPED) wait_for_previous_kernel();  // The first tile needs nothing from memory.
      if (tile.tokens) store(tile);
      tile = following;
    }
    if (counts() && blockIdx.x % CLUSTER == 0 && lane_index() == 0) {
      __threadfence();
      if (atomicInc(in.counters + 1, workers - 1) == workers - 1) in.counters[0] = 0;
    }
  }

 private:
  const Arguments& in;
  const int worker, workers, stages, down;
  int share_begin = 0, share_end = 0;      // this worker's stages of the shared tiles, laid end to end
  int passed_experts = 0, passed_tiles = 0;
  bool has_fixed_tile = worker >= first_with_fixed_tile();
  u32 x_stage = 0, staged_phases = 0;
  Ring<QUEUED_TILES> queue;
  Ring<MAILBOXES> mail;

  // A number is taken a tile ahead. If there were only one for each worker, some would get two at once, and others none.
  DEVICE int first_with_fixed_tile() const { return in.across * down <= in.shared_tiles + workers ? 0 : in.sharers; }
  DEVICE int first_counted() const { return in.shared_tiles + workers - first_with_fixed_tile(); }
  DEVICE bool counts() const { return GROUPED || first_counted() < in.across * down; }

  DEVICE Tile next() {
    Tile tile = {};
    tile.end_stage = stages;
    int index;
    if (share_begin < share_end) {
      // From the end, so that sums are handed on before any are waited for, and only ever to a later worker.
      // A GPU starts blocks in order, so the one that is waited for has started, however few multiprocessors are free.
      index = divide(share_end - 1, stages);
      const int start = index * stages;
      tile.first_stage = max(share_begin - start, 0), tile.end_stage = share_end - start;
      tile.peers = worker - divide((start + 1) * in.sharers - 1, in.shared_tiles * stages);
      share_end = start;
    } else if (has_fixed_tile) {
      index = in.shared_tiles + worker - first_with_fixed_tile(), has_fixed_tile = false;
    } else if (counts()) {
      index = first_counted() + take_number();
    } else {
      return tile;
    }
    const int output = (GROUPED ? place_in_experts(tile, index) : place_in_matrix(tile, index)) * OUTPUTS * CLUSTER;
    tile.first_output = output + blockIdx.x % CLUSTER * OUTPUTS;
    tile.stores = tile.end_stage == stages;
    if (tile.stores && BACKWARD) {
      tile.end_rank = in.lora_depth;
    } else if (tile.stores) {
      tile.first_rank = part_of(in, output) * in.lora_rank;
      tile.end_rank = (part_of(in, min(output + OUTPUTS * CLUSTER, in.rows) - 1) + 1) * in.lora_rank;
    }
    return tile;
  }

  DEVICE int take_number() {
    u32 number = 0;
    if (lane_index() == 0 && blockIdx.x % CLUSTER == 0) {
      number = atomicAdd(in.counters, 1);
      if (CLUSTER > 1) send_to(1, mail.at(MAIL, 4), number, mail.at(MAIL_FULL));
    } else if (lane_index() == 0) {
      arrive_and_expect(mail.at(MAIL_FULL), 4);
      mail.wait_full(MAIL_FULL);
      number = load_word(mail.at(MAIL, 4));
    }
    mail.advance();
    return uniform(number);
  }

  // These two fill in the tile's tokens, if there is such a tile, and return its place down the outputs.
  DEVICE int place_in_matrix(Tile& tile, int index) const {
    if (index >= in.across * down) return 0;
    const int first = divide(index, BAND * down) * BAND, size = min(BAND, in.across - first);
    const int within = index - first * down, place = divide(within, size);
    tile.first_token = (first + within - place * size) * in.tile_tokens;
    tile.tokens = min(in.tile_tokens, in.tokens - tile.first_token);
    return place;
  }

  DEVICE int place_in_experts(Tile& tile, int index) {
    for (; passed_experts < in.experts; passed_experts += 32) {
      const int expert = min(passed_experts + lane_index(), in.experts);
      const int begin = in.bounds[expert], count = in.bounds[min(expert + 1, in.experts)] - begin;
      int end_tile = ceil_div(count, MOST_TOKENS) * down;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0u, end_tile, distance);
        if (lane_index() >= distance) end_tile += earlier;
      }
      end_tile += passed_tiles;
      if (const u32 reached = __ballot_sync(~0u, index < end_tile)) {
        // An expert's tokens are cut evenly, because a short tile costs nearly as much decoding as a full one.
        const int found = __ffs(reached) - 1, tokens = __shfl_sync(~0u, count, found);
        const int across = ceil_div(tokens, MOST_TOKENS), size = ceil_div(tokens, across * GRAIN) * GRAIN;
        const int within = index - __shfl_sync(~0u, end_tile, found) + across * down, skipped = within % across * size;
        tile.expert = passed_experts + found;
        tile.first_token = __shfl_sync(~0u, begin, found) + skipped;
        tile.tokens = min(size, tokens - skipped);
        return within / across;
      }
      passed_tiles = __shfl_sync(~0u, end_tile, 31);
    }
    return 0;
  }

  DEVICE void announce(const Tile& tile) {
    queue.wait_free(TILE_FREE);
    __syncwarp();
    if (lane_index() == 0) {
#pragma unroll
      for (int i = 0; i < sizeof(Tile) / 4; i++)
        store_word(queue.at(TILES, sizeof(Tile)) + 4 * i, reinterpret_cast<const int*>(&tile)[i]);
      arrive(queue.at(TILE_FULL));
    }
    queue.advance();
    __syncwarp();
  }

  // Each warpgroup leaves its output in a stage of x's ring, which the loader has set aside.
  DEVICE void store(const Tile& tile) {
    x_stage += 2 * (tile.end_stage - tile.first_stage) + ceil_div(tile.end_rank - tile.first_rank, LORA_STEP);
#pragma unroll 1
    for (int group = 0; group < WARPGROUPS && tile.stores; group++, x_stage++) {
      x_stage %= X_STAGES;
      wait(shared_base() + X_STAGED + 8 * x_stage, staged_phases >> x_stage & 1);
      staged_phases ^= 1 << x_stage;
      const u32 from = shared_base() + X + x_stage * X_BYTES;
      const int output = tile.first_output + 64 * group, width = width_of(in);
      // TMA cuts a box short only at the end of y. So the rows before another expert's are stored one by one.
      const int boxed = GROUPED ? tile.tokens / BOX * BOX : tile.tokens;
      if (elected())
#pragma unroll 1
        for (int row = 0; row < boxed; row += BOX) store_box(from + row * 128, in.y, output, tile.first_token + row);
      u16* const y = static_cast<u16*>(in.y_rows);
      if (const int column = output + lane_index() % 8 * 8; column < width)
#pragma unroll 2
        for (int row = boxed + lane_index() / 8; row < tile.tokens; row += 4) {
          float4 chunk;
          load_4_words(reinterpret_cast<u32*>(&chunk), from + swizzled<128>(row * 128 + lane_index() % 8 * 16));
          *reinterpret_cast<float4*>(y + u64(tile.first_token + row) * width + column) = chunk;
        }
      wait_until_boxes_are_read();
      __syncwarp();
      if (lane_index() < CONSUMER_WARPS * CLUSTER)  // in the consumers' name
        arrive_in(lane_index() / CONSUMER_WARPS, shared_base() + X_FREE + 8 * x_stage);
    }
  }
};
