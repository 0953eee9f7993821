// mean and index_select, forward and backward, in __half and __nv_bfloat16.
// Every tensor is contiguous and seen as [outer, length, inner]. One thread makes one element.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef long long i64;

__device__ i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

template <typename T, typename Accumulator>
__device__ void mean(const T* x, T* out, i64 length, i64 inner, i64 count) {
    i64 i = thread_number();
    if (i >= count) return;
    const T* row = x + i / inner * length * inner + i % inner;
    Accumulator total = Accumulator(0.0f);
    for (i64 k = 0; k < length; ++k) total = total + Accumulator(row[k * inner]);
    out[i] = T(float(total) / float(length));
}

template <typename T>
__device__ void mean_grad(const T* incoming, T* grad, i64 length, i64 inner, i64 count) {
    i64 i = thread_number();
    if (i >= count) return;
    grad[i] = T(float(incoming[i / (length * inner) * inner + i % inner]) / float(length));
}

// Where element i of the selection lies in x.
__device__ i64 source(i64 i, const i64* index, i64 picks, i64 length, i64 inner) {
    i64 k = index[i / inner % picks];
    return (i / (picks * inner) * length + (k < 0 ? k + length : k)) * inner + i % inner;
}

template <typename T>
__device__ void gather(const T* x, const i64* index, T* out,
                       i64 picks, i64 length, i64 inner, i64 count) {
    i64 i = thread_number();
    if (i < count) out[i] = x[source(i, index, picks, length, inner)];
}

// Repeated indices meet in `grad`, so it is fp32, and the caller rounds it once.
template <typename T>
__device__ void scatter(const T* incoming, const i64* index, float* grad,
                        i64 picks, i64 length, i64 inner, i64 count) {
    i64 i = thread_number();
    if (i < count) atomicAdd(grad + source(i, index, picks, length, inner), float(incoming[i]));
}

#define MEAN_KERNEL(name, T, ...)                                                            \
    extern "C" __global__ void name(const T* a, T* b, i64 length, i64 inner, i64 count) {    \
        __VA_ARGS__(a, b, length, inner, count);                                             \
    }
#define INDEX_KERNEL(name, T, Out, body)                                                     \
    extern "C" __global__ void name(const T* a, const i64* index, Out* b,                    \
                                    i64 picks, i64 length, i64 inner, i64 count) {           \
        body(a, index, b, picks, length, inner, count);                                      \
    }
#define KERNELS(dtype, T)                                                                    \
    MEAN_KERNEL(mean_##dtype, T, mean<T, float>)                                             \
    MEAN_KERNEL(narrow_mean_##dtype, T, mean<T, T>) /* the fault: a 16-bit accumulator */    \
    MEAN_KERNEL(mean_grad_##dtype, T, mean_grad<T>)                                          \
    INDEX_KERNEL(index_select_##dtype, T, T, gather<T>)                                      \
    INDEX_KERNEL(index_select_grad_##dtype, T, float, scatter<T>)

KERNELS(float16, __half)
KERNELS(bfloat16, __nv_bfloat16)
