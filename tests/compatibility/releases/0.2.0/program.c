// Takes a library's folder, and prints what program.py does.
#include <kvx/kvx.h>
#include <stdio.h>
#include <stdlib.h>

enum { kPrompt = 200, kDim = 16, kLayers = 3, kMostQHeads = 4 };

static kvx_library* library;
static kvx_device* device;
static kvx_device_info deviceInfo = {.struct_size = sizeof deviceInfo};
static int lent;

static void check(kvx_status status) {
  if (status == KVX_OK) return;
  fprintf(stderr, "error: %s\n", kvx_last_error());
  exit(1);
}

static void* lend(void* user, size_t bytes) {
  void* data = NULL;
  check(kvx_device_allocate(user, bytes, &data));
  ++lent;
  return data;
}

static void takeBack(void* user, void* data, size_t bytes) {
  (void)bytes;
  kvx_device_free(user, data);
  --lent;
}

static DLTensor tensor(int code, int bits, int dimensions, int64_t* shape, const void* contents) {
  DLTensor made = {NULL, deviceInfo.tensors, dimensions, {code, bits, 1}, shape};
  size_t bytes = bits / 8;
  for (int i = 0; i < dimensions; ++i) bytes *= shape[i];
  check(kvx_device_allocate(device, bytes, &made.data));
  if (contents) check(kvx_device_upload(device, made.data, contents, bytes, NULL));
  return made;
}

// Of either sign, and from 1/2 to 1.
static DLTensor noise(int64_t* shape, uint32_t seed) {
  static uint16_t halves[kPrompt * kMostQHeads * kDim];
  for (uint32_t i = 0; i < shape[0] * shape[1] * shape[2]; ++i) {
    halves[i] = 0x3800 | ((i + seed) * (i + seed) * 2654435761U >> 16 & 0x83ff);
  }
  return tensor(kDLFloat, 16, 3, shape, halves);
}

static void step(kvx_cache* cache, kvx_sequence* sequence, uint32_t tokens) {
  const uint32_t start = kvx_sequence_length(sequence);
  const kvx_plan plan = {sizeof plan, 1, &sequence, &tokens, 1, tokens == kPrompt};
  check(kvx_cache_plan(cache, &plan, NULL));
  float hints[kPrompt], first[2];
  for (uint32_t i = 0; i < tokens; ++i) hints[i] = (start + i) * 37 % 211;
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    kvx_layer_info info = {.struct_size = sizeof info};
    check(kvx_library_get_layer_info(library, layer, &info));
    if (!info.q_heads) continue;
    int64_t queries[] = {tokens, info.q_heads, kDim}, keys[] = {tokens, 1, kDim};
    const uint32_t seed = 10000 * layer + kDim * start;
    const DLTensor q = noise(queries, seed + 1), k = noise(keys, seed + 2000),
                   v = noise(keys, seed + 6000), hint = tensor(kDLFloat, 32, 1, keys, hints),
                   out = tensor(kDLFloat, 32, 3, queries, NULL),
                   lse = tensor(kDLFloat, 32, 2, queries, NULL);
    if (plan.append_only) {
      const kvx_step prompt = {sizeof prompt, layer, .k = &k, .v = &v, .hints = &hint};
      check(kvx_cache_append(cache, &prompt, NULL));
      continue;
    }
    const kvx_step next = {sizeof next, layer, &q, &k, &v, &out, &lse, NULL, &hint};
    check(kvx_cache_attend(cache, &next, NULL));
    check(kvx_device_download(device, &first[0], out.data, sizeof(float), NULL));
    check(kvx_cache_step(cache, &next, NULL));
    check(kvx_device_download(device, &first[1], lse.data, sizeof(float), NULL));
    printf("step %f %f\n", first[0], first[1]);
  }
}

// Releases the sequence, and makes another of its bytes.
static kvx_sequence* swapOutAndIn(kvx_cache* cache, kvx_sequence* sequence) {
  size_t bytes = 0;
  check(kvx_sequence_export(sequence, NULL, 0, NULL, &bytes));
  void* data = malloc(bytes);
  check(kvx_sequence_export(sequence, data, bytes, NULL, &bytes));
  kvx_sequence_release(sequence);
  check(kvx_sequence_import(cache, data, bytes, NULL, &sequence));
  free(data);
  return sequence;
}

static void evictTheOldest(kvx_sequence* sequence) {
  int64_t shape[] = {kvx_sequence_length(sequence)};
  float positions[shape[0]];
  for (int i = 0; i < shape[0]; ++i) positions[i] = i;
  const DLTensor hints = tensor(kDLFloat, 32, 1, shape, positions);
  check(kvx_sequence_set_hints(sequence, kLayers - 1, &hints, NULL));
  check(kvx_sequence_evict(sequence, NULL));
}

static void printPositions(kvx_sequence* sequence) {
  uint32_t rows = 0;
  check(kvx_sequence_get_rows(sequence, kLayers - 1, &rows));
  int64_t shape[] = {1, rows};
  const DLTensor held = tensor(kDLInt, 32, 2, shape, NULL);
  const kvx_read read = {sizeof read, kLayers - 1, .positions = &held};
  check(kvx_sequence_read(sequence, &read, NULL));
  int32_t positions[rows];
  check(kvx_device_download(device, positions, held.data, sizeof positions, NULL));
  printf("positions");
  for (uint32_t i = 0; i < rows && positions[i] >= 0; ++i) printf(" %d", positions[i]);
  printf("\n");
}

int main(int argc, char** argv) {
  kvx_library_info info = {.struct_size = sizeof info};
  kvx_layer_info layer = {.struct_size = sizeof layer};
  kvx_budget budget = {.struct_size = sizeof budget};
  check(kvx_library_load(argv[argc - 1], NULL, &library));
  check(kvx_library_get_info(library, &info));
  check(kvx_library_get_layer_info(library, kLayers - 1, &layer));
  check(kvx_library_get_budget(library, &budget));
  printf("%s %s %u %u %f %d\n", info.name, info.policy, info.layers, info.key_dim, layer.scale,
         (int)budget.heavy_tokens);
  if (info.warning) fprintf(stderr, "%s\n", info.warning);

  check(kvx_device_open_for(library, &device));
  check(kvx_device_get_info(device, &deviceInfo));
  const kvx_allocator allocator = {sizeof allocator, device, lend, takeBack};
  const kvx_cache_options options = {sizeof options, .max_drop = 4, .allocator = &allocator};
  kvx_cache* cache = NULL;
  kvx_sequence *parent = NULL, *child = NULL;
  check(kvx_cache_create(library, device, &options, &cache));
  check(kvx_sequence_create(cache, &parent));
  budget.heavy_tokens = 40;
  check(kvx_sequence_set_budget(parent, &budget));
  check(kvx_sequence_set_prompt_length(parent, kPrompt));

  step(cache, parent, kPrompt);
  step(cache, parent, 3);
  check(kvx_sequence_fork(parent, NULL, &child));
  kvx_sequence_release(parent);
  check(kvx_sequence_drop(child, 2, NULL));
  step(cache, child, 1);
  printPositions(child);

  child = swapOutAndIn(cache, child);
  check(kvx_sequence_get_budget(child, &budget));
  printf("budget %d %f\n", (int)budget.heavy_tokens, budget.threshold);
  check(kvx_sequence_rewind(child, 10, NULL));
  evictTheOldest(child);
  step(cache, child, 1);
  printPositions(child);

  kvx_stats stats = {.struct_size = sizeof stats};
  check(kvx_device_wait(device, NULL));
  check(kvx_cache_get_stats(cache, 0, &stats));
  printf("sequences %d length %d\n", (int)stats.sequences, (int)kvx_sequence_length(child));
  printf("%s\n", stats.tuning == KVX_TUNING_DEFAULT ? "untuned" : "tuned");
  kvx_cache_clear(cache);
  kvx_cache_release(cache);
  kvx_device_release(device);
  kvx_library_release(library);
  return lent != 0;
}
