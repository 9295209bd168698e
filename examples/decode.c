// Decodes with kvx's C API: stores a prompt, then attends one token at a time.
//
//   kvx-gen --preset kvx --q-heads 8 --kv-heads 2 --head-dim 64 -o out/small
//   kvx-example-decode out/small
#include <kvx/kvx.h>
#include <stdio.h>
#include <stdlib.h>

enum { kPromptTokens = 300, kNewTokens = 8 };

static void check(kvx_status status) {
  if (status != KVX_OK) {
    fprintf(stderr, "error: %s\n", kvx_last_error());
    exit(1);
  }
}

// Allocates a contiguous tensor of three dimensions. An engine would describe its own memory.
static DLTensor allocate(kvx_device* device, DLDataType type, int64_t* shape) {
  kvx_device_info info = {.struct_size = sizeof info};
  check(kvx_device_get_info(device, &info));
  DLTensor tensor = {.device = info.tensors, .ndim = 3, .dtype = type, .shape = shape};
  check(kvx_device_allocate(device, shape[0] * shape[1] * shape[2] * type.bits / 8, &tensor.data));
  return tensor;
}

// Stands in for the model: random numbers of either sign, with magnitudes from 1/2 to 1.
static void randomize(kvx_device* device, const DLTensor* tensor) {
  const size_t count = tensor->shape[0] * tensor->shape[1] * tensor->shape[2];
  const int exponent = tensor->dtype.code == kDLBfloat ? 0x3f00 : 0x3800;
  const int signAndFraction = tensor->dtype.code == kDLBfloat ? 0x807f : 0x83ff;
  uint16_t* host = malloc(count * sizeof *host);
  if (!host) abort();
  for (size_t i = 0; i < count; ++i) host[i] = exponent | (rand() & signAndFraction);
  check(kvx_device_upload(device, tensor->data, host, count * sizeof *host, NULL));
  free(host);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s DIR, a folder that kvx-gen wrote\n", argv[0]);
    return 2;
  }
  kvx_library* library = NULL;
  kvx_device* device = NULL;
  kvx_cache* cache = NULL;
  kvx_sequence* sequence = NULL;
  kvx_library_info model = {.struct_size = sizeof model};
  check(kvx_library_load(argv[1], NULL, &library));
  check(kvx_library_get_info(library, &model));
  check(kvx_device_open_for(library, &device));
  check(kvx_cache_create(library, device, NULL, &cache));
  check(kvx_sequence_create(cache, &sequence));

  int64_t qShape[] = {1, model.q_heads, model.query_dim};
  int64_t kShape[] = {kPromptTokens, model.kv_heads, model.key_dim};
  int64_t vShape[] = {kPromptTokens, model.kv_heads, model.value_dim};
  int64_t outShape[] = {1, model.q_heads, model.value_dim};
  const DLTensor q = allocate(device, model.dtype, qShape);
  const DLTensor k = allocate(device, model.dtype, kShape);
  const DLTensor v = allocate(device, model.dtype, vShape);
  const DLTensor out = allocate(device, (DLDataType){kDLFloat, 32, 1}, outShape);

  // An engine attends to a prompt with its own kernel, so the cache only stores it.
  uint32_t tokens = kPromptTokens;
  kvx_plan plan = {.struct_size = sizeof plan,
                   .count = 1,
                   .sequences = &sequence,
                   .tokens = &tokens,
                   .append_only = 1};
  check(kvx_cache_plan(cache, &plan, NULL));
  for (uint32_t layer = 0; layer < model.layers; ++layer) {
    randomize(device, &k);
    randomize(device, &v);
    const kvx_step prompt = {.struct_size = sizeof prompt, .layer = layer, .k = &k, .v = &v};
    check(kvx_cache_append(cache, &prompt, NULL));
  }

  // Decoding takes one plan for each token, and one step for each layer.
  kShape[0] = vShape[0] = tokens = 1;
  plan.append_only = 0;
  for (int token = kPromptTokens; token < kPromptTokens + kNewTokens; ++token) {
    check(kvx_cache_plan(cache, &plan, NULL));
    for (uint32_t layer = 0; layer < model.layers; ++layer) {
      randomize(device, &q);
      randomize(device, &k);
      randomize(device, &v);
      const kvx_step step = {
          .struct_size = sizeof step, .layer = layer, .q = &q, .k = &k, .v = &v, .out = &out};
      check(kvx_cache_step(cache, &step, NULL));
    }
    float first = 0;
    check(kvx_device_download(device, &first, out.data, sizeof first, NULL));
    printf("token %d: out[0] = %+.5f\n", token, first);
  }

  kvx_stats stats = {.struct_size = sizeof stats};
  check(kvx_cache_get_stats(cache, 0, &stats));
  printf("%llu tokens in %llu bytes\n", (unsigned long long)kvx_sequence_length(sequence),
         (unsigned long long)stats.page_bytes + stats.ring_bytes);

  kvx_cache_release(cache);
  kvx_device_free(device, q.data);
  kvx_device_free(device, k.data);
  kvx_device_free(device, v.data);
  kvx_device_free(device, out.data);
  kvx_device_release(device);
  kvx_library_release(library);
  return 0;
}
