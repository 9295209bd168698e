// An engine that owns its blocks. Two requests have the same first block, which is stored once.
//
//   kvx-gen --preset kvx --residual block --paged --q-heads 8 --kv-heads 2 --head-dim 64 -o out
//   kvx-example-paged out
#include <kvx/kvx_paged.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRequests = 2, kWidth = 2, kBlocks = 3, kSuffix = 5, kDecodeSteps = 3 };

static kvx_device* device;

static void check(kvx_status status) {
  if (status != KVX_OK) {
    fprintf(stderr, "error: %s\n", kvx_last_error());
    exit(1);
  }
}

static size_t bytesOf(const DLTensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

// A contiguous tensor, which the device frees when it is released. An engine would describe its
// own.
static DLTensor allocate(DLDataType type, int axes, int64_t* shape) {
  kvx_device_info info = {.struct_size = sizeof info};
  check(kvx_device_get_info(device, &info));
  DLTensor tensor = {.device = info.tensors, .ndim = axes, .dtype = type, .shape = shape};
  check(kvx_device_allocate(device, bytesOf(&tensor), &tensor.data));
  return tensor;
}

static void upload(const DLTensor* tensor, const void* from) {
  check(kvx_device_upload(device, tensor->data, from, bytesOf(tensor), NULL));
}

// Stands in for the model: random numbers of either sign, with magnitudes from 1/2 to 1.
static void randomize(const DLTensor* tensor) {
  const int exponent = tensor->dtype.code == kDLBfloat ? 0x3f00 : 0x3800;
  const int signAndFraction = tensor->dtype.code == kDLBfloat ? 0x807f : 0x83ff;
  uint16_t* host = malloc(bytesOf(tensor));
  if (!host) abort();
  for (size_t i = 0; i < bytesOf(tensor) / 2; ++i) host[i] = exponent | (rand() & signAndFraction);
  upload(tensor, host);
  free(host);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s DIR, a folder that kvx-gen --paged wrote\n", argv[0]);
    return 2;
  }
  kvx_library* library = NULL;
  kvx_library_info model = {.struct_size = sizeof model};
  kvx_paged_layout layout = {.struct_size = sizeof layout};
  check(kvx_library_load(argv[1], NULL, &library));
  check(kvx_library_get_info(library, &model));
  check(kvx_paged_get_layout(library, 0, &layout));
  if (layout.tail_slides) {
    fprintf(stderr, "error: this engine shares no tails; generate with --residual block\n");
    return 1;
  }
  const int32_t block = (int32_t)layout.unit_tokens;
  const uint32_t maxRows = block + kRequests * kSuffix;
  const kvx_paged_options options = {
      .struct_size = sizeof options, .max_requests = kRequests, .max_rows = maxRows};
  kvx_paged* paged = NULL;
  check(kvx_device_open_for(library, &device));
  check(kvx_paged_create(library, device, &options, &paged));

  // One layer's pool. Both requests' tables start with block 2, and each has a ring for its tail.
  const DLDataType bytes = {kDLUInt, 8, 1};
  const DLDataType ints = {kDLInt, 32, 1};
  const int64_t ringBytes = (int64_t)layout.tail_tokens * layout.tail_row_bytes;
  const DLTensor blocks =
      allocate(bytes, 3, (int64_t[]){kBlocks, model.kv_heads, layout.unit_bytes});
  const DLTensor table = allocate(ints, 2, (int64_t[]){kRequests, kWidth});
  const DLTensor tail = allocate(bytes, 3, (int64_t[]){kRequests, model.kv_heads, ringBytes});
  const DLTensor tailTable = allocate(ints, 2, (int64_t[]){kRequests, 1});
  upload(&table, (int32_t[]){2, 0, 2, 1});
  upload(&tailTable, (int32_t[]){0, 1});
  const kvx_paged_pool pool = {sizeof pool, &blocks, &table, ringBytes ? &tail : NULL,
                               ringBytes ? &tailTable : NULL};

  const DLTensor queryStart = allocate(ints, 1, (int64_t[]){kRequests + 1});
  const DLTensor seqLens = allocate(ints, 1, (int64_t[]){kRequests});
  const DLTensor workspace =
      allocate(bytes, 1, (int64_t[]){(int64_t)kvx_paged_workspace_bytes(paged)});
  const DLTensor q = allocate(model.dtype, 3, (int64_t[]){maxRows, model.q_heads, model.query_dim});
  const DLTensor k = allocate(model.dtype, 3, (int64_t[]){maxRows, model.kv_heads, model.key_dim});
  const DLTensor v =
      allocate(model.dtype, 3, (int64_t[]){maxRows, model.kv_heads, model.value_dim});
  const DLTensor out = allocate((DLDataType){kDLFloat, 32, 1}, 3,
                                (int64_t[]){maxRows, model.q_heads, model.value_dim});
  const kvx_step step = {.struct_size = sizeof step, .q = &q, .k = &k, .v = &v, .out = &out};

  // In the first step, request 0 fills the shared block and request 1 already reads it.
  for (int32_t done = 0; done <= kDecodeSteps; ++done) {
    const int32_t tokens[] = {done ? 1 : block + kSuffix, done ? 1 : kSuffix};
    const int32_t length = block + kSuffix + done;
    upload(&queryStart, (int32_t[]){0, tokens[0], tokens[0] + tokens[1]});
    upload(&seqLens, (int32_t[]){length, length});
    const kvx_paged_batch batch = {.struct_size = sizeof batch,
                                   .query_start = &queryStart,
                                   .seq_lens = &seqLens,
                                   .workspace = &workspace,
                                   .rows = tokens[0] + tokens[1],
                                   .longest_step = tokens[0]};
    kvx_paged_work work = {.struct_size = sizeof work};
    check(kvx_paged_plan(paged, &batch, NULL, &work));

    // A model does this for each of its layers, with that layer's pool.
    randomize(&q);
    randomize(&k);
    randomize(&v);
    check(kvx_paged_write(paged, &work, &pool, &step, NULL));
    check(kvx_paged_attend(paged, &work, &pool, &step, NULL));

    const float* ofSecond =
        (const float*)out.data + (size_t)tokens[0] * model.q_heads * model.value_dim;
    float first = 0;
    check(kvx_device_download(device, &first, ofSecond, sizeof first, NULL));
    printf("request 1 has %d tokens: out[0] = %+.5f\n", length, first);
  }

  kvx_paged_release(paged);
  kvx_device_release(device);
  kvx_library_release(library);
  return 0;
}
