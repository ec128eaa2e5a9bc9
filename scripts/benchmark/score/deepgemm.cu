// Launches DeepGEMM's Hopper scoring kernels, whose headers build_peers.py takes from PyPI, without its torch extension.
// Tile sizes, stages and thread counts are the ones that DeepGEMM itself picks on an H100.
#include <cuda.h>
#include <cuda_runtime.h>

#include <deep_gemm/impls/sm90_fp8_mqa_logits.cuh>
#include <deep_gemm/impls/sm90_fp8_paged_mqa_logits.cuh>

namespace {

constexpr uint32_t SMS = 132, DIM = 128, PAGE = 64, THREADS = 640, SHARED = 168 * 1024;

struct Axis {
    cuuint64_t size, stride;  // the stride is in bytes, and unused for the first axis
    cuuint32_t box;
};

CUtensorMap tensor_map(void* base, bool fp8, std::initializer_list<Axis> axes) {
    static const auto encode = [] {
        void* function;
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    cuuint64_t sizes[3], strides[3];
    cuuint32_t boxes[3], steps[3] = {1, 1, 1}, rank = 0;
    for (const Axis& axis : axes) sizes[rank] = axis.size, strides[rank] = axis.stride, boxes[rank++] = axis.box;
    CUtensorMap map;
    if (encode(&map, fp8 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32, rank, base, sizes,
               strides + 1, boxes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               fp8 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        abort();
    return map;
}

template <typename Kernel, typename... Args>
int launch(Kernel kernel, cudaStream_t stream, Args... args) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED);
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{SMS, THREADS, SHARED, stream, &overlap, 1};
    return cudaLaunchKernelEx(&config, kernel, args...);
}

}  // namespace

// Row r's scores for the keys [starts[r], ends[r]) land at the beginning of its row of `out`.
extern "C" int packed(cudaStream_t stream, void* queries, void* keys, void* scales, void* weights, uint32_t* starts,
                      uint32_t* ends, float* out, uint32_t rows, uint32_t heads, uint32_t cols, uint32_t pitch) {
    const auto kernel = heads == 64 ? deep_gemm::sm90_fp8_mqa_logits<64, DIM, 2, 256, 3, 3, SMS, 128, 512, float>
                                    : deep_gemm::sm90_fp8_mqa_logits<32, DIM, 4, 256, 3, 3, SMS, 128, 512, float>;
    return launch(kernel, stream, rows, cols, pitch, starts, ends, out,
                  tensor_map(queries, true, {{DIM, 1, DIM}, {rows * heads, DIM, 128}}),
                  tensor_map(keys, true, {{DIM, 1, DIM}, {cols, DIM, 256}}),
                  tensor_map(scales, false, {{cols, 4, 256}, {1, 0, 1}}),
                  tensor_map(weights, false, {{heads, 4, heads}, {rows, 4 * heads, 128 / heads}}));
}

extern "C" int plan(cudaStream_t stream, uint32_t* lengths, uint32_t* schedule, uint32_t batch, uint32_t next_n) {
    deep_gemm::sched::sm90_paged_mqa_logits_metadata<256, 256, SMS>
        <<<1, 32, 1024, stream>>>(batch, next_n, false, lengths, nullptr, schedule);
    return cudaGetLastError();
}

template <uint32_t NextN, uint32_t Heads>
constexpr auto paged_kernel =
    deep_gemm::sm90_fp8_paged_mqa_logits<NextN, Heads, DIM, PAGE, false, false, 3, 3, 256, 128, 512, float>;

// A page holds its 64 keys, then their 64 scales. `next_n` is 1 or 2.
extern "C" int paged(cudaStream_t stream, void* queries, char* cache, void* weights, uint32_t* lengths,
                     uint32_t* table, uint32_t* schedule, float* out, uint32_t batch, uint32_t next_n, uint32_t heads,
                     uint32_t pages, uint32_t table_pitch, uint32_t pitch) {
    const auto kernel = heads == 64 ? (next_n == 1 ? paged_kernel<1, 64> : paged_kernel<2, 64>)
                                    : (next_n == 1 ? paged_kernel<1, 32> : paged_kernel<2, 32>);
    const uint32_t rows = batch * next_n, page_bytes = PAGE * (DIM + 4);
    return launch(kernel, stream, batch, pitch, table_pitch, lengths, out, table, nullptr, schedule,
                  tensor_map(queries, true, {{DIM, 1, DIM}, {rows * heads, DIM, next_n * heads}}),
                  tensor_map(cache, true, {{DIM, 1, DIM}, {PAGE, DIM, PAGE}, {pages, page_bytes, 1}}),
                  tensor_map(cache + PAGE * DIM, false, {{PAGE, 4, PAGE}, {pages, page_bytes, 1}}),
                  tensor_map(weights, false, {{heads, 4, heads}, {rows, 4 * heads, next_n}}));
}
