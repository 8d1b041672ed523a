// Token and position embeddings.
#include "matrix.cuh"

KERNEL(BLOCK) embed(Rows out, const u32* ids, Matrix tokens, int is_transposed, const float* position_table, BatchPositions positions) {
    ThreadCoord at(out.width);
    if (at.row >= out.count) return;
    int id = ids[at.row];
    Pack<> sum = {}, token;
    if (position_table) sum = load(position_table + i64(positions.get_position(at.row)) * out.width + at.column, at.count);
    if (!is_transposed) {
        token = tokens.load<PACK>(id, at.column);
    } else if (tokens.storage == F16) {
        // With the type known, the eight loads are in flight together.
        UNROLL for (int i = 0; i < PACK; i++) token[i] = to_float(((const f16*)tokens.data)[tokens.get_offset(at.column + min(i, at.count - 1), id)]);
    } else {
        UNROLL for (int i = 0; i < PACK; i++) token[i] = tokens.load<1>(at.column + i, id)[0];
    }
    UNROLL for (int i = 0; i < PACK; i++) sum[i] += token[i];
    out.data.store(out.get_offset(at.row) + at.column, at.count, sum);
}
