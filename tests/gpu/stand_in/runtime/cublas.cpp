// Matrix products. cuBLAS chooses its kernel by shapes and alignments, so those are listed.
//
// Its headers are not in every toolkit. Arguments after the last that is used are left undeclared.
#include <cstring>

#include "launches.h"

namespace stand_in {
namespace {

enum BlasStatus { kBlasSuccess = 0, kBlasInvalidValue = 7 };

struct BlasHandle {
  cudaStream_t stream = nullptr;
};

struct Matrix {
  const void* data;
  int64_t stride;
  int transposed = 0;

  int64_t alignment() const { return int64_t(1) << __builtin_ctzll(Address(data) | 256); }
};

struct Product {
  int64_t m, n, k, batches;
  Matrix a, b, c;
};

struct Layout {
  int64_t rows, columns, stride;
};

BlasStatus multiply(const char* name, cudaStream_t stream, const Product& product) {
  Lock lock;
  const auto& [m, n, k, batches, a, b, c] = product;
  for (const Matrix& matrix : {a, b, c}) {
    if (m && n && k && !is_mapped(Address(matrix.data), 1)) return kBlasInvalidValue;
  }
  count_launch(name, stream, of_arithmetic(2.0 * m * n * k * batches));
  if (is_listing) {
    list_launch(name, {m, n, k, batches, a.transposed, b.transposed, a.stride, b.stride, c.stride},
                {a.alignment(), b.alignment(), c.alignment()});
  }
  return kBlasSuccess;
}

}  // namespace

EXPORT BlasStatus cublasCreate_v2(BlasHandle** handle) {
  *handle = new BlasHandle;
  return kBlasSuccess;
}

EXPORT BlasStatus cublasLtCreate(BlasHandle** handle) { return cublasCreate_v2(handle); }

EXPORT BlasStatus cublasSetStream_v2(BlasHandle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return kBlasSuccess;
}

EXPORT BlasStatus cublasSgemm_v2(BlasHandle* handle, int a_op, int b_op, int m, int n, int k, void*, void* a,
                                 int lda, void* b, int ldb, void*, void* c, int ldc) {
  return multiply(__func__, handle->stream, {m, n, k, 1, {a, lda, a_op}, {b, ldb, b_op}, {c, ldc}});
}

EXPORT BlasStatus cublasGemmEx(BlasHandle* handle, int a_op, int b_op, int m, int n, int k, void*, void* a,
                               int, int lda, void* b, int, int ldb, void*, void* c, int, int ldc) {
  return multiply(__func__, handle->stream, {m, n, k, 1, {a, lda, a_op}, {b, ldb, b_op}, {c, ldc}});
}

EXPORT BlasStatus cublasSgemmStridedBatched(BlasHandle* handle, int a_op, int b_op, int m, int n, int k,
                                            void*, void* a, int lda, int64_t, void* b, int ldb, int64_t,
                                            void*, void* c, int ldc, int64_t, int batches) {
  return multiply(__func__, handle->stream, {m, n, k, batches, {a, lda, a_op}, {b, ldb, b_op}, {c, ldc}});
}

EXPORT BlasStatus cublasGemmStridedBatchedEx(BlasHandle* handle, int a_op, int b_op, int m, int n, int k,
                                             void*, void* a, int, int lda, int64_t, void* b, int, int ldb,
                                             int64_t, void*, void* c, int, int ldc, int64_t, int batches) {
  return multiply(__func__, handle->stream, {m, n, k, batches, {a, lda, a_op}, {b, ldb, b_op}, {c, ldc}});
}

// --- cuBLASLt, which takes products with a bias, and those of int8 ---

EXPORT BlasStatus cublasLtMatrixLayoutCreate(Layout** layout, int, int64_t rows, int64_t columns,
                                             int64_t stride) {
  *layout = new Layout{rows, columns, stride};
  return kBlasSuccess;
}

EXPORT BlasStatus cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return kBlasSuccess;
}

EXPORT BlasStatus cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                                 void* result, int* found) {
  constexpr size_t kBytesOfAResult = 96;
  memset(result, 0, kBytesOfAResult);
  *found = 1;
  return kBlasSuccess;
}

EXPORT BlasStatus cublasLtMatmul(void*, void*, void*, void* a, Layout* of_a, void* b, Layout* of_b, void*,
                                 void*, Layout*, void* out, Layout* of_out, void*, void*, size_t,
                                 cudaStream_t stream) {
  const int64_t m = of_out->rows, n = of_out->columns, k = m ? of_a->rows * of_a->columns / m : 0;
  const Matrix left = {a, of_a->stride, of_a->rows != m}, right = {b, of_b->stride, of_b->columns != n};
  return multiply(__func__, stream, {m, n, k, 1, left, right, {out, of_out->stride}});
}

EXPORT size_t cublasLtGetVersion() { return 130100; }

}  // namespace stand_in
