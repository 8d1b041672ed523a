use gpt_core::Random;
use gpt_kernels::{Buffer, Cache, Dropout, Format, Heads, Span, Training, dropout_keeps};
use gpt_tests::{assert_close, normal, pick};

use crate::{F32_TOLERANCE, assert_gradient, on_every_backend, operand, oracle, poisoned, read, widen};

on_every_backend!(
    attention_with_and_without_dropout,
    attention_over_a_cache,
    texts_share_a_pass_and_a_copied_cache,
    rotary_positions
);

/// Heads, sequences and their length. The first cases are long enough to be shared among threads.
fn shapes(random: &mut Random) -> Vec<(Heads, usize, usize)> {
    let mut shapes = vec![(Heads { query: 4, kv: 4, size: 32 }, 1, 75), (Heads { query: 4, kv: 2, size: 70 }, 2, 37)];
    shapes.extend((0..10).map(|_| {
        let kv = pick(random, &[1, 2, 3]);
        let heads = Heads { query: kv * pick(random, &[1, 2]), kv, size: pick(random, &[2, 6, 16, 18]) };
        (heads, pick(random, &[1, 2]), pick(random, &[1, 2, 15, 16, 17, 25, 49]))
    }));
    shapes
}

fn attention_with_and_without_dropout<B: Training>(backend: &mut B, random: &mut Random) {
    for (case, (heads, sequences, length)) in shapes(random).into_iter().enumerate() {
        let (rows, rate, keys) = (sequences * length, [0.0, 0.3][case % 2], [7, 0xdead_beef]);
        let (keys_on, start) = (backend.copy_of(&keys[..sequences]), backend.copy_of(&[0]));
        let (span, dropout) =
            (Span { length, start: &*start }, (rate > 0.0).then_some(Dropout { rate, site: 5, keys: &*keys_on }));
        let mask = |sequence: usize, head, query, key| {
            f64::from(dropout_keeps(rate, keys[sequence], 5, head * length + query, key)) / (1.0 - f64::from(rate))
        };
        let (attend, what) =
            (|qkv: &[f64]| oracle::attend(qkv, heads, length, mask), format!("{heads:?} x {sequences} x {length}"));

        let (qkv_on, qkv) = operand(backend, random, rows * heads.qkv_width());
        let (mut out, mut log_sums) = (poisoned(backend, rows * heads.width()), poisoned(backend, rows * heads.query));
        backend.attend(&mut out, &mut log_sums, None, &qkv_on, heads, span, dropout);
        assert_close(&read(backend, &out), &attend(&qkv), F32_TOLERANCE, &what);

        let (mut d_qkv, (d_out_on, d_out)) = (poisoned(backend, qkv.len()), operand(backend, random, out.len()));
        backend.attend_backward(&mut d_qkv, &d_out_on, &out, &log_sums, &qkv_on, heads, span, dropout);
        assert_gradient(&read(backend, &d_qkv), &qkv, &d_out, attend, &what);
    }
}

/// The cache starts as NaN, and the scores are large enough to overflow a softmax that is not shifted. Whole
/// numbers lose nothing in f16.
fn attention_over_a_cache<B: Training>(backend: &mut B, random: &mut Random) {
    let slots = backend.copy_of(&[1]);
    for ((heads, _, length), format) in shapes(random).into_iter().zip([Format::F32, Format::F16].into_iter().cycle()) {
        let qkv: Vec<f32> = normal(random, length * heads.qkv_width()).iter().map(|x| (x * 8.0).round()).collect();
        let (mut cache, mut found, mut done) =
            (poisoned(backend, 2 * B::cache_len(heads, length, format)), Vec::new(), 0);
        while done < length {
            let rows = pick(random, &[1, 1, 3, 16, 30]).min(length - done);
            let part = backend.copy_of(&qkv[done * heads.qkv_width()..][..rows * heads.qkv_width()]);
            let (mut out, mut log_sums) =
                (poisoned(backend, rows * heads.width()), poisoned(backend, rows * heads.query));
            let start = backend.copy_of(&[done as u32]);
            backend.attend(
                &mut out,
                &mut log_sums,
                Some(Cache { memory: &mut *cache, texts: 2, slots: &*slots, format }),
                &part,
                heads,
                Span { length: rows, start: &*start },
                None,
            );
            found.extend(read(backend, &out));
            done += rows;
        }
        let expected = oracle::attend(&widen(&qkv), heads, length, |_, _, _, _| 1.0);
        assert_close(&found, &expected, F32_TOLERANCE, &format!("{heads:?} x {length}"));
    }
}

/// One text's cache is copied to a second slot, and then both take a token at once, at different positions.
fn texts_share_a_pass_and_a_copied_cache<B: Training>(backend: &mut B, random: &mut Random) {
    let (heads, length, cut) = (Heads { query: 6, kv: 2, size: 18 }, 21, 17);
    let row = heads.qkv_width();
    for format in [Format::F32, Format::F16] {
        let qkv: Vec<f32> = normal(random, (length + 1) * row).iter().map(|x| (x * 4.0).round() / 4.0).collect();
        let mut memory = poisoned(backend, 3 * B::cache_len(heads, length + 1, format));
        let attend = |backend: &mut B, memory: &mut B::Owned<f32>, qkv: &[f32], slots: &[u32], starts: &[u32]| {
            let (rows, [slots_on, starts]) = (qkv.len() / row, [slots, starts].map(|words| backend.copy_of(words)));
            let (mut out, mut sums, qkv) =
                (poisoned(backend, rows * heads.width()), poisoned(backend, rows * 6), backend.copy_of(qkv));
            let cache = Cache { memory: &mut **memory, texts: 3, slots: &*slots_on, format };
            backend.attend(
                &mut out,
                &mut sums,
                Some(cache),
                &qkv,
                heads,
                Span { length: rows / slots.len(), start: &*starts },
                None,
            );
            read(backend, &out)
        };
        attend(backend, &mut memory, &qkv[..length * row], &[2], &[0]);
        let slots = backend.copy_of(&[2, 0]);
        backend.copy_cache(Cache { memory: &mut *memory, texts: 3, slots: &*slots, format }, heads, cut);
        let next = [&qkv[cut * row..][..row], &qkv[length * row..]].concat();
        let found = attend(backend, &mut memory, &next, &[0, 2], &[cut as u32, length as u32]);

        let all = oracle::attend(&widen(&qkv), heads, length + 1, |_, _, _, _| 1.0);
        let expected = [cut, length].map(|position| &all[position * heads.width()..][..heads.width()]).concat();
        assert_close(&found, &expected, F32_TOLERANCE, &format!("{format:?}"));
    }
}

fn rotary_positions<B: Training>(backend: &mut B, random: &mut Random) {
    for (heads, sequences, length) in shapes(random) {
        let (mut qkv_on, qkv) = operand(backend, random, sequences * length * heads.qkv_width());
        let ((angles_on, angles), start) = (operand(backend, random, (3 + length) * heads.size), backend.copy_of(&[3]));
        let (span, rotate) =
            (Span { length, start: &*start }, |qkv: &[f64]| oracle::rotate(qkv, &angles, heads, 3, length));
        backend.rotate(&mut qkv_on, &angles_on, heads, span);
        assert_close(&read(backend, &qkv_on), &rotate(&qkv), F32_TOLERANCE, "rotated");

        let (mut d_on, d_out) = operand(backend, random, qkv.len());
        backend.rotate_backward(&mut d_on, &angles_on, heads, span);
        assert_gradient(&read(backend, &d_on), &qkv, &d_out, rotate, "d_qkv");
    }
}
