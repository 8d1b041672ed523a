//! The names of the switches' values, which files and command lines share.

use gpt_kernels::{Activation, NormKind};

use crate::{Dtype, Positions};

/// One of a few named values.
pub trait Choice: Copy + PartialEq + 'static {
    /// Every value with its name. Images store the index, so a new value goes last.
    const ALL: &[(&str, Self)];

    /// The place of this value in [`Self::ALL`].
    fn index(self) -> usize {
        Self::ALL.iter().take_while(|(_, value)| *value != self).count()
    }

    /// The name of this value.
    fn name(self) -> &'static str {
        Self::ALL[self.index()].0
    }

    /// The value of that name.
    fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(known, _)| *known == name).map(|(_, value)| *value)
    }
}

impl Choice for NormKind {
    const ALL: &[(&str, Self)] = &[("layer", Self::Layer), ("rms", Self::Rms)];
}

impl Choice for Positions {
    const ALL: &[(&str, Self)] = &[("learned", Self::Learned), ("rope", Self::Rotary), ("none", Self::None)];
}

impl Choice for Activation {
    const ALL: &[(&str, Self)] =
        &[("gelu", Self::Gelu), ("gelu-tanh", Self::GeluTanh), ("relu", Self::Relu), ("swiglu", Self::Swiglu)];
}

impl Choice for Dtype {
    const ALL: &[(&str, Self)] = &[("f32", Self::F32), ("f16", Self::F16), ("bf16", Self::Bf16), ("int8", Self::Int8)];
}

/// For `#[serde(with = "by_name")]`.
#[cfg(feature = "safetensors")]
pub(crate) mod by_name {
    use alloc::string::String;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Choice;

    pub fn serialize<T: Choice, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(value.name())
    }

    pub fn deserialize<'de, T: Choice, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        let name = String::deserialize(deserializer)?;
        T::named(&name).ok_or_else(|| D::Error::custom(format_args!("unknown setting {name:?}")))
    }
}
