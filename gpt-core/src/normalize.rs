//! The one form that corpora and prompts are brought into.

use alloc::borrow::Cow;

use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// Composes accents (NFC), ends lines with `\n` alone, and drops byte order marks.
/// Text that is cut before an ASCII character, but not inside a `\r\n`, may be normalized piece by piece.
pub fn normalize(text: &str) -> Cow<'_, str> {
    let mut text = Cow::Borrowed(text);
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n").into();
    }
    if text.is_ascii() {
        return text;
    }
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "").into();
    }
    // Composing is slow, and few lines need it.
    let is_composed = |line: &str| line.is_ascii() || is_nfc_quick(line.chars()) == IsNormalized::Yes;
    if text.split_inclusive('\n').all(is_composed) {
        return text;
    }
    let compose = |line| if is_composed(line) { Cow::Borrowed(line) } else { line.nfc().collect() };
    Cow::Owned(text.split_inclusive('\n').map(compose).collect())
}
