// Stands in for cuBLASLt: D = alpha · op(A) · op(B) + beta · C + bias, column-major, as its documentation defines it.
// The numbers of the attributes are those of cublasLt.h. With SHIM_CORRUPT_BLAS its results are wrong.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>

#include "driver.h"

namespace {

constexpr int SUCCESS = 0, INVALID_VALUE = 7;
constexpr int REAL_32F = 0, REAL_16BF = 14, COMPUTE_32F = 68, EPILOGUE_BIAS = 4;
constexpr int TRANSA = 3, TRANSB = 4, EPILOGUE = 7, BIAS_POINTER = 8;
constexpr int MAX_WORKSPACE = 1, REDUCTION_MASK = 3, ALIGNMENT_A = 5;

using Attributes = std::map<int, uint64_t>;

struct Layout {
    int type;
    int64_t rows, columns, leading;

    float get(const void* data, int64_t row, int64_t column) const {
        int64_t index = column * leading + row;
        return type == REAL_32F ? ((float*)data)[index] : __builtin_bit_cast(float, uint32_t(((uint16_t*)data)[index]) << 16);
    }

    void set(void* data, int64_t row, int64_t column, float value) const {
        uint32_t bits = __builtin_bit_cast(uint32_t, value);
        if (type == REAL_32F) ((float*)data)[column * leading + row] = value;
        else ((uint16_t*)data)[column * leading + row] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// It holds what the caller promised, so that each product can be held to that.
struct Algorithm {
    uint64_t alignments[4], workspace, unused[3];
};

struct Found {
    Algorithm algorithm;
    size_t workspace;
    int state;
    float waves;
    int reserved[4];
};

int set(Attributes* attributes, int name, const void* value, size_t size, size_t expected) {
    if (size != expected) return INVALID_VALUE;
    return memcpy(&((*attributes)[name] = 0), value, size), SUCCESS;
}

}  // namespace

EXPORT size_t cublasLtGetVersion() { return 130'000; }
EXPORT int cublasLtCreate(int** handle) { return *handle = new int, SUCCESS; }
EXPORT int cublasLtDestroy(int* handle) { return delete handle, SUCCESS; }

EXPORT int cublasLtMatrixLayoutCreate(Layout** layout, int type, int64_t rows, int64_t columns, int64_t leading) {
    *layout = new Layout{type, rows, columns, leading};
    return (type == REAL_32F || type == REAL_16BF) && leading >= rows ? SUCCESS : INVALID_VALUE;
}

EXPORT int cublasLtMatmulDescCreate(Attributes** product, int compute, int scale) {
    return *product = new Attributes, compute == COMPUTE_32F && scale == REAL_32F ? SUCCESS : INVALID_VALUE;
}

EXPORT int cublasLtMatmulPreferenceCreate(Attributes** wishes) {
    *wishes = new Attributes;
    for (int i = 0; i < 4; i++) (**wishes)[ALIGNMENT_A + i] = 256;
    return SUCCESS;
}

EXPORT int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
EXPORT int cublasLtMatmulDescDestroy(Attributes* product) { return delete product, SUCCESS; }
EXPORT int cublasLtMatmulPreferenceDestroy(Attributes* wishes) { return delete wishes, SUCCESS; }

EXPORT int cublasLtMatmulDescSetAttribute(Attributes* product, int name, const void* value, size_t size) {
    return set(product, name, value, size, name == BIAS_POINTER ? 8 : name == TRANSA || name == TRANSB || name == EPILOGUE ? 4 : 0);
}

EXPORT int cublasLtMatmulPreferenceSetAttribute(Attributes* wishes, int name, const void* value, size_t size) {
    return set(wishes, name, value, size, name == MAX_WORKSPACE ? 8 : name == REDUCTION_MASK || wishes->count(name) ? 4 : 0);
}

// It has nothing for a depth of 24, so that the way without it is tested too.
EXPORT int cublasLtMatmulAlgoGetHeuristic(int*, Attributes* product, Layout* a, Layout*, Layout*, Layout*, Attributes* wishes,
                                          int, Found* found, int* count) {
    *found = {}, found->algorithm.workspace = (*wishes)[MAX_WORKSPACE];
    for (int i = 0; i < 4; i++) found->algorithm.alignments[i] = (*wishes)[ALIGNMENT_A + i];
    return *count = ((*product)[TRANSA] ? a->rows : a->columns) != 24, SUCCESS;
}

EXPORT int cublasLtMatmul(int*, Attributes* product, const float* alpha, const void* a, const Layout* of_a, const void* b,
                          const Layout* of_b, const float* beta, const void* c, const Layout* of_c, void* d, const Layout* of_d,
                          const Algorithm* algorithm, char* workspace, size_t workspace_bytes, Stream* stream) {
    bool turn_a = (*product)[TRANSA], turn_b = (*product)[TRANSB];
    auto bias = (*product)[EPILOGUE] == EPILOGUE_BIAS ? (const void*)(*product)[BIAS_POINTER] : nullptr;
    int64_t depth = turn_a ? of_a->rows : of_a->columns;
    bool fits = (turn_a ? of_a->columns : of_a->rows) == of_d->rows && (turn_b ? of_b->rows : of_b->columns) == of_d->columns &&
                (turn_b ? of_b->columns : of_b->rows) == depth && of_a->type == REAL_16BF && of_b->type == REAL_16BF &&
                of_c->type == of_d->type && workspace_bytes >= algorithm->workspace && uint64_t(workspace) % 256 == 0;
    const void* data[] = {a, b, c, d};
    for (int i = 0; i < 4; i++) fits &= uint64_t(data[i]) % algorithm->alignments[i] == 0;
    if (!fits) return INVALID_VALUE;

    enqueue(stream, [=, alpha = *alpha, beta = *beta, of_a = *of_a, of_b = *of_b, of_c = *of_c, of_d = *of_d] {
        workspace[0] = workspace[workspace_bytes - 1] = -1;
        for (int64_t column = 0; column < of_d.columns; column++)
            for (int64_t row = 0; row < of_d.rows; row++) {
                float sum = 0;
                for (int64_t k = 0; k < depth; k++)
                    sum += (turn_a ? of_a.get(a, k, row) : of_a.get(a, row, k)) * (turn_b ? of_b.get(b, column, k) : of_b.get(b, k, column));
                if (getenv("SHIM_CORRUPT_BLAS")) sum *= 1.25f;
                sum = alpha * sum + (beta != 0 ? beta * of_c.get(c, row, column) : 0);
                of_d.set(d, row, column, sum + (bias ? of_d.get(bias, row, 0) : 0));
            }
    });
    return SUCCESS;
}
