// Attention and its gradients on a CPU, in fp32, for heads of the WIDTH that native.py defines.
// A block of queries lies in the lanes of one or two vectors, so a softmax never crosses lanes.
// It uses XLA's C interface, since the C++ one takes many times as long to compile.

#include <float.h>
#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

#if !defined(LANES) && defined(__AVX512F__)
#define LANES 16
#elif !defined(LANES) && defined(__AVX__)
#define LANES 8
#elif !defined(LANES)
#define LANES 4
#endif

enum { BLOCK = 2 * LANES, WIDEST_BLOCK = 32, KEYS_IN_CACHE = 48, FLOATS_AHEAD = 2048, LINE = 64 };

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Whole __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));

// The compiler must see each call's `vectors`, to keep a tile in registers.
#define INLINE static inline __attribute__((always_inline))

// Over a block's scores: i counts their vectors, and v says which of the queries.
#define EACH_SCORE(block, i, v)                     \
  for (int64_t key = 0; key < (block).keys; key++) \
    for (int64_t v = 0, i = key * vectors; v < vectors; v++, i++)

// A query sees a slot up to its last, if the examined bits of the slot's tag are the wanted ones.
typedef struct {
  int32_t examined[WIDEST_BLOCK], wanted[WIDEST_BLOCK], last[WIDEST_BLOCK];
} Rule;

typedef struct {
  const float *queries, *keys, *values;  // (rows, count or slots, heads, WIDTH), as the results.
  const Rule* rules;  // These and the tags are a mask, for each run of neighbouring rows.
  const int32_t* tags;
  const float *bias, *d_read;  // Either may be NULL. The bias is (rows, slots).
  float* results[3];           // What is read; or, given d_read, the three gradients.
  int64_t rows, count, slots, heads, masks, rules_a_mask;
  float* rooms;  // One for each thread.
  atomic_int_fast64_t next_head, started, working;
  const XLA_FFI_Api* api;
  XLA_FFI_Future* future;
} Job;

// One head of one row, with its keys side by side, and room for a block's scores.
typedef struct {
  int64_t row, index;
  const float *keys, *values;
  float *d_keys, *d_values, *weights, *d_scores;
} Head;

// Some of a head's queries, `down` apart in their array, and the run of keys that they see.
typedef struct {
  int64_t queries, down, first_key, keys;
} Block;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE Vector all(float x) { return x - (Vector){0}; }

INLINE Vector either(Whole is_first, Vector first, Vector second) {
  return (Vector)((is_first & (Whole)first) | (~is_first & (Whole)second));
}

// exp(x) for x up to 0, as a power of two times a Taylor series. Below -60 it gives 0.
INLINE Vector exponential(Vector x) {
  const float rounder = 0x1.8p23f;  // Adding it leaves the nearest whole number in the low bits.
  Vector shifted = x * 1.44269504f + rounder, power = shifted - rounder, series = {0};
  Vector rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // Two parts of log 2.
  const float terms[] = {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  for (int i = 0; i < 8; i++) series = series * rest + terms[i];
  return either(x < -60.0f, all(0), series * (Vector)(((Bits)shifted + 127) << 23));
}

// c += a b, where b and c are so many vectors wide. Each `down` leads to a matrix's next row.
INLINE void add_product(int vectors, int64_t height, int64_t depth, const float* a, int64_t a_down,
                        int64_t a_along, const float* b, float* c, int64_t down) {
  const int tile = vectors == 1 ? 8 : 6;
  uintptr_t soon = (uintptr_t)a + FLOATS_AHEAD * sizeof(float);
  for (int64_t top = 0; top < height; top += tile) {
    Vector sums[8][2] = {0};
    const float* rows[8];
    for (int r = 0; r < tile; r++) rows[r] = a + least(top + r, height - 1) * a_down;
    for (int64_t i = 0; i < depth; i++) {
      // With few queries, memory is slower than the arithmetic, so fetch ahead.
      if (vectors == 1) __builtin_prefetch((void*)(soon += tile * sizeof(float)));
      for (int r = 0; r < tile; r++)
        for (int v = 0; v < vectors; v++)
          sums[r][v] += rows[r][i * a_along] * ((const Vector*)(b + i * down))[v];
    }
    for (int r = 0; r < tile; r++)
      for (int v = 0; v < vectors; v++)
        if (top + r < height) ((Vector*)(c + (top + r) * down))[v] += sums[r][v];
  }
}

INLINE void copy_rows(int64_t count, const float* from, int64_t from_down, float* to,
                      int64_t to_down) {
  for (int64_t row = 0; row < count; row++)
    for (int i = 0; i < WIDTH; i += LANES)
      *(Vector*)(to + row * to_down + i) = *(const Vector*)(from + row * from_down + i);
}

// Adds the products of the head's keys or values with a row for each query.
INLINE void add_scores(int vectors, Block block, const float* of_keys, const float* of_queries,
                       float scale, float* scores) {
  const int lanes = vectors * LANES;
  _Alignas(LINE) float turned[WIDTH * BLOCK];
  memset(turned, 0, WIDTH * lanes * sizeof(float));
  for (int q = 0; q < block.queries; q++)
    for (int i = 0; i < WIDTH; i++) turned[i * lanes + q] = of_queries[q * WIDTH + i] * scale;
  const float* run = of_keys + block.first_key * WIDTH;
  add_product(vectors, block.keys, WIDTH, run, WIDTH, 1, turned, scores, lanes);
}

// Writes, for each query, a weighted sum of the head's keys or values.
INLINE void write_sums(int vectors, Block block, const float* of_keys, const float* weights,
                       float* out) {
  const int lanes = vectors * LANES;
  _Alignas(LINE) float turned[WIDTH * BLOCK];
  memset(turned, 0, WIDTH * lanes * sizeof(float));
  for (int64_t at = 0; at < block.keys; at += KEYS_IN_CACHE) {
    const float* run = of_keys + (block.first_key + at) * WIDTH;
    const int64_t depth = least(KEYS_IN_CACHE, block.keys - at);
    add_product(vectors, WIDTH, depth, run, 1, WIDTH, weights + at * lanes, turned, lanes);
  }
  for (int q = 0; q < block.queries; q++)
    for (int i = 0; i < WIDTH; i++) out[q * block.down + i] = turned[i * lanes + q];
}

// Adds, for each key, a weighted sum of the queries' rows.
INLINE void add_sums(int vectors, Block block, const float* of_queries, const float* weights,
                     float* of_keys) {
  for (int i = 0; i < WIDTH; i += BLOCK)
    add_product(2, block.keys, block.queries, weights, vectors * LANES, 1, of_queries + i,
                of_keys + block.first_key * WIDTH + i, WIDTH);
}

// In place. A query that sees nothing gets weights of 0.
INLINE void softmax(int vectors, Block block, Vector* scores) {
  Vector highest[2] = {all(-FLT_MAX), all(-FLT_MAX)}, sums[2] = {0};
  EACH_SCORE(block, i, v) highest[v] = either(scores[i] > highest[v], scores[i], highest[v]);
  EACH_SCORE(block, i, v) sums[v] += scores[i] = exponential(scores[i] - highest[v]);
  for (int v = 0; v < vectors; v++) sums[v] = either(sums[v] == 0, sums[v], 1 / sums[v]);
  EACH_SCORE(block, i, v) scores[i] *= sums[v];
}

// For a vector of queries, from this one on.
INLINE Whole sees(const Rule* rules, int64_t query, const int32_t* tags, int32_t slot) {
  const Rule* own = rules + query / WIDEST_BLOCK;
  const int lane = query % WIDEST_BLOCK;
  Whole examined = tags[slot] & *(Whole*)(own->examined + lane);
  return (examined == *(Whole*)(own->wanted + lane)) & (slot <= *(Whole*)(own->last + lane));
}

INLINE bool is_seen(int vectors, const Rule* rules, int64_t query, const int32_t* tags,
                    int32_t slot) {
  uint64_t found = 0;
  for (int v = 0; v < vectors; v++)
    for (int i = 0; i < LANES / 2; i++)
      found |= ((Pairs)sees(rules, query + v * LANES, tags, slot))[i];
  return found;
}

// For the queries from `start` on. It reads only from the first key that they see to the last.
INLINE void do_block(int vectors, const Job* job, Head head, int64_t start) {
  const int64_t mask = head.row / (job->rows / job->masks);
  const Rule* rules = job->rules + mask * job->rules_a_mask;
  const int32_t* tags = job->tags + mask * job->slots;
  int64_t first = 0, end = job->slots;
  while (first < end && !is_seen(vectors, rules, start, tags, first)) first++;
  while (first < end && !is_seen(vectors, rules, start, tags, end - 1)) end--;
  const int64_t count = least(vectors * LANES, job->count - start);
  const Block block = {count, job->heads * WIDTH, first, end - first};
  const int64_t place = (head.row * job->count + start) * block.down + head.index * WIDTH;
  const float scale = 1 / sqrtf(WIDTH);

  Vector *weights = (Vector*)head.weights, *d_scores = (Vector*)head.d_scores;
  EACH_SCORE(block, i, v) {
    const int64_t slot = first + i / vectors;
    const Vector bias = all(job->bias ? job->bias[head.row * job->slots + slot] : 0);
    weights[i] = either(sees(rules, start + v * LANES, tags, slot), bias, all(-INFINITY));
  }
  _Alignas(LINE) float queries[BLOCK * WIDTH], d_read[BLOCK * WIDTH];
  copy_rows(count, job->queries + place, block.down, queries, WIDTH);
  add_scores(vectors, block, head.keys, queries, scale, head.weights);
  softmax(vectors, block, weights);
  if (!job->d_read) {
    write_sums(vectors, block, head.values, head.weights, job->results[0] + place);
    return;
  }

  Vector means[2] = {0};
  EACH_SCORE(block, i, v) d_scores[i] = all(0);
  copy_rows(count, job->d_read + place, block.down, d_read, WIDTH);
  add_scores(vectors, block, head.values, d_read, 1, head.d_scores);
  EACH_SCORE(block, i, v) means[v] += weights[i] * d_scores[i];
  EACH_SCORE(block, i, v) d_scores[i] = weights[i] * (d_scores[i] - means[v]) * scale;
  write_sums(vectors, block, head.keys, head.d_scores, job->results[0] + place);
  add_sums(vectors, block, queries, head.d_scores, head.d_keys);
  add_sums(vectors, block, d_read, head.weights, head.d_values);
}

static int64_t floats_in_a_room(int64_t slots) { return slots * (4 * WIDTH + 2 * BLOCK); }

static void do_head(const Job* job, int64_t number, float* room) {
  const int64_t slots = job->slots, down = job->heads * WIDTH, size = slots * WIDTH;
  Head head = {number / job->heads, number % job->heads, room, room + size};
  head.d_keys = room + 2 * size, head.d_values = room + 3 * size;
  head.weights = room + 4 * size, head.d_scores = head.weights + slots * BLOCK;

  const int64_t place = head.row * slots * down + head.index * WIDTH;
  if (job->heads == 1) {
    head.keys = job->keys + place, head.values = job->values + place;
  } else {  // Where they lie, far apart, a head's keys compete for a few sets of the cache.
    copy_rows(slots, job->keys + place, down, room, WIDTH);
    copy_rows(slots, job->values + place, down, room + size, WIDTH);
  }
  if (job->d_read) memset(head.d_keys, 0, 2 * size * sizeof(float));
  for (int64_t start = 0; start < job->count; start += BLOCK)
    if (job->count - start > LANES) do_block(2, job, head, start);
    else do_block(1, job, head, start);
  if (job->d_read) {
    copy_rows(slots, head.d_keys, WIDTH, job->results[1] + place, down);
    copy_rows(slots, head.d_values, WIDTH, job->results[2] + place, down);
  }
}

#define CALL(api, name, ...) \
  api->XLA_FFI_##name(       \
      &(XLA_FFI_##name##_Args){XLA_FFI_##name##_Args_STRUCT_SIZE, NULL, __VA_ARGS__})

// A head is one thread's, so no result depends on their number. The last to finish tells XLA.
static void work(void* shared) {
  Job* job = shared;
  float* room = job->rooms + job->started++ * floats_in_a_room(job->slots);
  for (int64_t head; (head = job->next_head++) < job->rows * job->heads;) do_head(job, head, room);
  if (--job->working) return;
  CALL(job->api, Future_SetAvailable, job->future);
  free(job);
}

// Takes queries, keys, values, rules and tags. Then may come the bias; or, for gradients, d_read.
XLA_FFI_Error* pegasus_attend(XLA_FFI_CallFrame* frame) {
  const XLA_FFI_Api* api = frame->api;
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* told = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    told->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                              XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    return NULL;
  }
  XLA_FFI_Buffer** given = (XLA_FFI_Buffer**)frame->args.args;
  const int64_t *shape = given[0]->dims, slots = given[1]->dims[1], results = frame->rets.size;
  int64_t threads;
  XLA_FFI_Future_Create_Args promise = {XLA_FFI_Future_Create_Args_STRUCT_SIZE};
  XLA_FFI_Error* error = CALL(api, ThreadPool_NumThreads, frame->ctx, &threads);
  if (error || (error = api->XLA_FFI_Future_Create(&promise))) return error;
  threads = least(threads, shape[0] * shape[2]);

  Job* job = malloc(sizeof(Job) + LINE + threads * floats_in_a_room(slots) * sizeof(float));
  if (!job) return CALL(api, Error_Create, "Out of memory.", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
  const float* last = frame->args.size > 5 ? given[5]->data : NULL;
  *job = (Job){
      .queries = given[0]->data, .keys = given[1]->data, .values = given[2]->data,
      .rules = given[3]->data, .tags = given[4]->data,
      .bias = results == 1 ? last : NULL, .d_read = results == 1 ? NULL : last,
      .rows = shape[0], .count = shape[1], .slots = slots, .heads = shape[2],
      .masks = given[3]->dims[0], .rules_a_mask = given[3]->dims[1],
      .rooms = (float*)(((uintptr_t)(job + 1) + LINE - 1) / LINE * LINE),
      .working = threads, .api = api, .future = frame->future = promise.future,
  };
  for (int i = 0; i < results; i++) job->results[i] = ((XLA_FFI_Buffer*)frame->rets.rets[i])->data;
  // Scheduling fails only without a pool, and the pool has just been counted.
  while (--threads) CALL(api, ThreadPool_Schedule, frame->ctx, work, job);
  work(job);
  return NULL;
}
