// Rotary positions and activations, where they are not fused into a neighbour. The host defines BF16_ELEMENTS, ALIGNED
// and ACTIVATION.
#include "activation.cuh"
#include "rope.cuh"

// Rotates each of `heads` by its position's angles, or back if `direction` is -1.
KERNEL(BLOCK) apply_rope(Rows heads, Rope rope, float direction) {
    int half_width = heads.width / 2;
    ThreadCoord at(half_width);
    if (at.row >= heads.count) return;
    Element* head = heads.data.as() + heads.get_offset(at.row) + at.column;
    Pack<> low = load(head, at.count), high = load(head + half_width, at.count);
    Rotation rotation = Rotation::load(rope, heads, at.row, at.column, at.count);
    store(head, at.count, rotation.apply(low, high, -direction));
    store(head + half_width, at.count, rotation.apply(high, low, direction));
}

KERNEL(BLOCK) activate(Rows out, Rows x) {
    ThreadCoord at(out.width);
    if (at.row >= out.count) return;
    Preactivation input = Preactivation::load(x.data.as() + x.get_offset(at.row) + at.column, out.width, at.count);
    store(out.data.as() + out.get_offset(at.row) + at.column, at.count, input.activate());
}

// Replaces `x` by its gradient.
KERNEL(BLOCK) activate_backward(Rows d_out, Rows x) {
    ThreadCoord at(d_out.width);
    if (at.row >= d_out.count) return;
    Element* input = x.data.as() + x.get_offset(at.row) + at.column;
    Pack<> gradient = load(d_out.data.as() + d_out.get_offset(at.row) + at.column, at.count);
    Preactivation::load(input, d_out.width, at.count).compute_gradient(gradient).store(input, d_out.width, at.count);
}
