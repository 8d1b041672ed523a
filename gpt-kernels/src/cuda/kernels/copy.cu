// Copies, conversions and packing.
#include "batch.cuh"
#include "dropout.cuh"
#include "matrix.cuh"

// `out = dropout(x)`, or `out += dropout(x)`. Their types and strides may differ.
struct CopyRowsTask {
    Rows out, x;
    Dropout dropout;
    i64 is_accumulating;
};

KERNEL(BLOCK) copy_rows(BATCH(CopyRowsTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    ThreadCoord at(task.x.width, block);
    if (at.row >= task.x.count) return;
    Pack<> value = task.x.data.load(task.x.get_offset(at.row) + at.column, at.count);
    value = RowMask(task.dropout, at.row, task.x.width).apply(value, at.column);
    i64 index = task.out.get_offset(at.row) + at.column;
    Pack<> addend = task.is_accumulating ? task.out.data.load(index, at.count) : Pack<>{};
    UNROLL for (int i = 0; i < PACK; i++) value[i] += addend[i];
    task.out.data.store(index, at.count, value);
}

// Writes zeros if `from` is null.
struct CopyWordsTask {
    u32* to;
    const u32* from;
    i64 count;
};

KERNEL(BLOCK) copy_words(BATCH(CopyWordsTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    i64 first = i64(block) * BLOCK * PACK + threadIdx.x;
    u32 words[PACK];
    UNROLL for (int i = 0; i < PACK; i++) words[i] = task.from && first + i * BLOCK < task.count ? task.from[first + i * BLOCK] : 0;
    UNROLL for (int i = 0; i < PACK; i++) if (first + i * BLOCK < task.count) task.to[first + i * BLOCK] = words[i];
}

// Packs `weights[outputs, inputs]` in panels of f32.
struct PackPanelsTask {
    float* packed;
    const float* weights;
    int outputs, inputs;
};

// A row here is one input of one panel.
KERNEL(BLOCK) pack_panels(BATCH(PackPanelsTask)) {
    auto [task, block, block_count] = batch.get_assignment();
    ThreadCoord at(PANEL, block);
    int panel_start = at.row / task.inputs * PANEL, first_output = panel_start + at.column, input = at.row % task.inputs;
    if (panel_start >= task.outputs) return;
    Pack<> pack;
    UNROLL for (int i = 0; i < PACK; i++)
        pack[i] = first_output + i < task.outputs ? task.weights[i64(first_output + i) * task.inputs + input] : 0;
    store(task.packed + i64(at.row) * PANEL + at.column, PACK, pack);
}
