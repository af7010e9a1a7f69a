/* The vendor's GEMMs for NZ weights and for groups, which are in vendor.py. cann.c includes this. */

typedef struct {
  uint64_t length;
  Tensor *tensors[];
} Tensors;

Tensors *aclCreateTensorList(Tensor *const *tensors, uint64_t length) {
  Tensors *list = malloc(sizeof *list + length * sizeof *tensors);
  list->length = length;
  memcpy(list->tensors, tensors, length * sizeof *tensors);
  return list;
}
int aclDestroyTensorList(Tensors *list) {
  for (uint64_t i = 0; list && i < list->length; i++) aclDestroyTensor(list->tensors[i]);
  return free(list), OK;
}
/* It holds only hints for tiling. */
__attribute__((weak)) void *aclCreateIntArray(const int64_t *values, uint64_t length) { return NULL; }

static Tensor *first(Tensors *list) { return list && list->length ? list->tensors[0] : NULL; }

static int answer(const char *refusal, uint64_t *workspace, void **executor) {
  *workspace = 0;
  *executor = contexts;
  if (!refusal) return OK;
  snprintf(last_error, sizeof last_error, "[double] %s", refusal);
  return BAD_PARAMETER;
}

const char *(*vendor_gemm_nz)(Tensor *a, Tensor *b, Tensor *scale_a, Tensor *scale_b, Tensor *bias,
                              int64_t group_size, Tensor *out);

int aclnnQuantMatmulWeightNz(void) { return OK; }
int aclnnQuantMatmulWeightNzGetWorkspaceSize(Tensor *a, Tensor *b, Tensor *scale_a, Tensor *scale_b,
                                             Tensor *y_scale, Tensor *a_offset, Tensor *b_offset,
                                             Tensor *y_offset, Tensor *bias, bool transpose_a,
                                             bool transpose_b, int64_t group_size, Tensor *out,
                                             uint64_t *workspace, void **executor) {
  return answer(vendor_gemm_nz(a, b, scale_a, scale_b, bias, group_size, out), workspace, executor);
}

typedef const char *Grouped(Tensor *a, Tensor *b, Tensor *scale_a, Tensor *scale_b, Tensor *bias,
                            Tensor *groups, int64_t split_item, int64_t group_type,
                            int64_t list_type, Tensor *out);
Grouped *vendor_grouped, *vendor_grouped_nz;

#define GROUPED_INPUTS                                                                             \
  Tensors *a, Tensors *b, Tensors *bias, Tensors *scale_b, void *offset, void *antiquant_scale,    \
      void *antiquant_offset, Tensors *scale_a, Tensor *groups, void *activation,                  \
      void *activation_scale, void *activation_offset, int64_t split_item, int64_t group_type,     \
      int64_t list_type, int64_t activation_type
#define GROUPED_OUTPUTS                                                                            \
  Tensors *out, void *features, void *out_scale, uint64_t *workspace, void **executor
#define RUN_GROUPED(kernel)                                                                        \
  answer(kernel(first(a), first(b), first(scale_a), first(scale_b), first(bias), groups,           \
                split_item, group_type, list_type, first(out)),                                    \
         workspace, executor)

int aclnnGroupedMatmulV4(void) { return OK; }
int aclnnGroupedMatmulV4GetWorkspaceSize(GROUPED_INPUTS, GROUPED_OUTPUTS) {
  return RUN_GROUPED(vendor_grouped);
}

int aclnnGroupedMatmulWeightNz(void) { return OK; }
int aclnnGroupedMatmulWeightNzGetWorkspaceSize(GROUPED_INPUTS, void *tuning, int64_t group_size,
                                               GROUPED_OUTPUTS) {
  return RUN_GROUPED(vendor_grouped_nz);
}
