// From codes in shared memory to the tensor cores' left operand, in registers.
//
// A warpgroup has 64 outputs. Its thread 32w + 4g + t has two neighbouring ones, and of each 8 columns of depth the
// pair 2t, 2t + 1. So for one step of 64 it needs 16 pairs of weights: weights[2n + i] is the output i at the depth
// 8n + 2t. A pair costs three instructions: a dot product of bytes gives its place in the table, then comes the load,
// and then the product with the scale. So a decoder has three parts, between which the tensor cores can be fed:
// `fetch`, `look_up` and `write`.
#pragma once
#include "layout.cuh"

DEVICE void fill_table(const Arguments& in) {
  constexpr int THREADS = 32 * CONSUMER_WARPS;
#pragma unroll
  for (int first = 0; first < TABLE_PAIRS * 8; first += THREADS) {
    const int at = first + threadIdx.x;
    if (at < TABLE_PAIRS * 8) store_4_times(shared_base() + TABLE + 16 * at, in.table[at >> 3]);
  }
  sync_first(THREADS);
}

// Keeps a value in a register. The compiler would rather work it out again from the thread's index, which is slow.
DEVICE u32 kept(u32 value) { return __shfl_sync(~0u, value, lane_index()); }

// Bytes b and b + 2 of one word, and then of another.
DEVICE u32 alternate_bytes(int b) { return 0x6420 + 0x1111 * b; }

// A thread's outputs are rows. A pair is two neighbouring codes of a row, and shares a scale.
struct ForwardDecoder {
  struct Codes {
    u32 words[2][8], high[2][2], scales;
  };
  struct Values {
    u32 pairs[16], scales;
  };
  u32 row, first_code, table, own_byte, t;

  // The first of a thread's two, in its warpgroup.
  static DEVICE u32 output(u32 thread) { return thread % 128 / 4 * 2; }

  DEVICE ForwardDecoder() : t(threadIdx.x % 4) {
    row = kept(threadIdx.x / 4 * 2);
    first_code = kept(swizzled<CODES_PITCH>(row * CODES_PITCH));
    table = kept(shared_base() + TABLE + 4 * lane_index());
    own_byte = kept(128 << 8 * t);
  }

  DEVICE Codes fetch(u32 panel, u32 scales, int step) const {
    const u32 first = panel + first_code;
    Codes codes;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      load_4_words(codes.words[i], (first ^ (step * CODES_PITCH / 2)) + i * CODES_PITCH);
      if (BITS == 4) load_4_words(codes.words[i] + 4, (first ^ (step * 32 + 16)) + i * CODES_PITCH);
      if (BITS == 3) load_2_words(codes.high[i], panel + CODES_BYTES + (row + i) * HIGH_PITCH + 8 * step);
    }
    codes.scales = load_word(scales + 2 * (step * PANEL_ROWS + row));
    return codes;
  }

  DEVICE Values look_up(const Codes& codes) const {
    const auto& [words, high, scales] = codes;
    Values values;
    values.scales = scales;
#pragma unroll
    for (int n = 0; n < 8; n++)
#pragma unroll
      for (int i = 0; i < 2; i++) {
        u32 place;
        if (BITS == 4) {
          place = dot_4_bytes(words[i][n], own_byte, table);
        } else {  // Four pairs at once, a byte each: the low bits of both codes, and then their high bits.
          const u32* low = words[i] + n / 4 * 2;
          u32 pairs = __byte_perm(low[0], low[1], alternate_bytes(t / 2)) >> t % 2 * 4 & 0x0f0f0f0f;
          if (BITS == 3) pairs |= __funnelshift_r(high[i][n / 4], high[i][n / 4], 2 * t + 28) & 0x30303030;
          place = dot_4_bytes(pairs, 128 << n % 4 * 8, table);
        }
        values.pairs[2 * n + i] = load_word(place);
      }
    return values;
  }

  static DEVICE void write(u32* weights, const Values& values) {
#pragma unroll
    for (int j = 0; j < 16; j++)
      weights[j] = multiply_pairs(values.pairs[j], __byte_perm(values.scales, 0, j % 2 ? 0x3232 : 0x1010));
  }
};

// A thread's outputs are columns. A pair is two rows' codes in one column, each with its own scale.
// A transposing load gives a thread 16 bits of both rows, which the warps share out. The threads of a warp take
// different parts, so that their outputs fall in different banks.
struct BackwardDecoder {
  struct Codes {
    u32 words[8], high_words[8], scale_pairs[8];
  };
  struct Values {
    u32 pairs[16], scale_pairs[8];
  };
  u32 low, high, scale, table, part, g, high_lane;

  static DEVICE u32 part_for(u32 thread) {
    return BITS == 4 ? (thread / 32 + thread / 16) % 2 : (thread / 32 + thread / 8) % 4;
  }
  static DEVICE u32 output(u32 thread) {
    const u32 g = thread / 4 % 8;
    return (BITS == 4 ? thread / 64 % 2 * 32 + 4 * g : 8 * g) + 2 * part_for(thread);
  }

  DEVICE BackwardDecoder() : g(lane_index() / 4) {
    const int group = threadIdx.x / 128, w = threadIdx.x / 32 % 4, t = threadIdx.x % 4;
    table = kept(shared_base() + TABLE + 4 * lane_index());
    part = kept(part_for(threadIdx.x));
    low = kept(swizzled<CODES_PITCH>(lane_index() * CODES_PITCH + 16 * (BITS == 4 ? 2 * group + w / 2 : group)));
    high = CODES_BYTES + lane_index() * HIGH_PITCH;
    high_lane = 16 * group + g / 2 * 4 + t;
    scale = kept(group * 256 + t * 32);
  }

  DEVICE Codes fetch(u32 panel, u32 scales, int step) const {
    Codes codes;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int first_row = 64 * step + 32 * half;
      load_transposed(codes.words + 4 * half, panel + low + first_row * CODES_PITCH);
      if (BITS == 3) load_transposed(codes.high_words + 4 * half, panel + high + first_row * HIGH_PITCH);
      load_4_words(codes.scale_pairs + 4 * half, scales + scale + 128 * step + 16 * half);
    }
    return codes;
  }

  DEVICE Values look_up(const Codes& codes) const {
    const auto& [words, high_words, scale_pairs] = codes;
    Values values;
#pragma unroll
    for (int n = 0; n < 8; n += 2) {
      // A byte for each of four rows. Its first column's code is at the bottom, and its second's at SHIFT.
      constexpr u32 SHIFT = BITS == 4 ? 4 : 2, MASK = 0x01010101 * ((1 << SHIFT) - 1);
      u32 rows = __byte_perm(words[n], words[n + 1], alternate_bytes(BITS == 4 ? part : part / 2));
      if (BITS < 4) rows >>= part % 2 * 4;
      u32 columns[2] = {rows & MASK, rows & MASK << SHIFT};
      if (BITS == 3) {
        const u32 first = __shfl_sync(~0u, high_words[n], high_lane);
        const u32 second = __shfl_sync(~0u, high_words[n + 1], high_lane);
        const u32 bits = __byte_perm(first, second, alternate_bytes(g % 2)) >> 2 * part;
        columns[0] |= bits << 2 & 0x04040404, columns[1] |= bits << 3 & 0x10101010;
      }
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const int i = j % 2, upper = j / 2;
        const u32 place = dot_2_bytes(columns[i], upper, (128 | 128u << BITS << 16) >> i * SHIFT, table);
        values.pairs[2 * (n + upper) + i] = load_word(place);
        values.scale_pairs[n + upper] = scale_pairs[n + upper];
      }
    }
    return values;
  }

  static DEVICE void write(u32* weights, const Values& values) {
#pragma unroll
    for (int j = 0; j < 16; j++) weights[j] = multiply_pairs(values.pairs[j], values.scale_pairs[j / 2]);
  }
};

// Integers need no decoding. Their sums are scaled at the end, by each token's scale and each output's.
struct IntegerDecoder {
  using Codes = u32;  // where they lie
  using Values = u32;
  u32 row;

  static DEVICE u32 output(u32 thread) { return ForwardDecoder::output(thread); }

  DEVICE IntegerDecoder() {
    const u32 lane = lane_index(), own = threadIdx.x / 32 * 16 + lane % 8 * 2 + lane / 8 % 2;
    row = kept(swizzled<128>(own * 128 + lane / 16 * 16));
  }

  DEVICE Codes fetch(u32 panel, u32, int step) const { return panel + step * CODES_BYTES + row; }

  DEVICE Values look_up(Codes at) const { return at; }

  static DEVICE void write(u32* weights, Values at) {
#pragma unroll
    for (int j = 0; j < 4; j++) load_rows(weights + 4 * j, at ^ 32 * j);
  }
};

template <int TOKENS> struct IntegerScales {
  float of_tokens[TOKENS / 32], of_outputs[2];  // The lanes share out the tokens.

  DEVICE void fetch(const Arguments& in, const Tile& tile) {
    const u32 thread = fresh_thread_index(), output = tile.first_output + thread / 4 * 2;
#pragma unroll
    for (int i = 0; i < TOKENS / 32; i++)
      of_tokens[i] = in.token_scales[min(tile.first_token + 32 * i + lane_index(), in.tokens - 1)];
    for (int i = 0; i < 2; i++) of_outputs[i] = output < width_of(in) ? in.output_scales[output + i] : 0;
  }

  DEVICE void apply(float* sums) const {
    const u32 t = fresh_thread_index() % 4;
#pragma unroll
    for (int j = 0; j < TOKENS / 8; j++)
#pragma unroll
      for (int e = 0; e < 2; e++) {
        const u32 bits = __shfl_sync(~0u, __float_as_int(of_tokens[j / 4]), j % 4 * 8 + 2 * t + e);
#pragma unroll
        for (int i = 0; i < 2; i++) {
          float& sum = sums[4 * j + 2 * i + e];
          pin(sum);
          sum = float(__float_as_int(sum)) * __int_as_float(bits) * of_outputs[i];
          pin(sum);
        }
      }
  }
};

#if BITS == 8
using Decoder = IntegerDecoder;
#elif BACKWARD
using Decoder = BackwardDecoder;
#else
using Decoder = ForwardDecoder;
#endif

// LoRA's factor, for the same two outputs. It is so small that it comes straight from global memory.
struct LoraOperand {
  u32 words[4 * LORA_MMAS];

  DEVICE void fetch(const Arguments& in, const Tile& tile, int first_rank) {
    const u32 thread = fresh_thread_index();
    const int output = tile.first_output + thread / 128 * 64 + Decoder::output(thread);
    const int own_first = BACKWARD ? 0 : part_of(in, output) * in.lora_rank;
    const int rank = first_rank - own_first + thread % 4 * 2;
    const u32 ranks = output < width_of(in) && first_rank < tile.end_rank ? BACKWARD ? in.lora_depth : in.lora_rank : 0;
    const long long pitch = BACKWARD ? in.columns : in.lora_rank;
    const u16* from = in.factor + (BACKWARD ? (tile.expert * in.lora_depth + rank) * pitch + output
                                            : (tile.expert * in.rows + output) * pitch + rank);
#pragma unroll
    for (int j = 0; j < 4 * LORA_MMAS; j++) {
      const u16* at = from + j % 2 * pitch + j / 2 * 8 * (BACKWARD ? pitch : 1);
      words[j] = u32(rank + j / 2 * 8) < ranks ? *reinterpret_cast<const u32*>(at) : 0;
    }
  }

  DEVICE void arrange(u32* weights) const {
#pragma unroll
    for (int j = 0; j < 4 * LORA_MMAS; j++)  // Given a plain copy, ptxas makes each wgmma wait for the one before.
      weights[j] = BACKWARD ? __byte_perm(words[j & ~1], words[j | 1], j % 2 ? 0x7632 : 0x5410)
                            : multiply_pairs(words[j], make_pair(1, 1));
  }
};
