//! The classic recipes, each as the flags that it stands for.

use clap::ValueEnum;

/// A named set of flags. Any flag on the command line overrides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Preset {
    /// 4 layers of width 128, context 128
    Tiny,
    /// 4 layers of width 128, context 256
    #[value(name = "tiny-256")]
    Tiny256,
    /// nanoGPT's 10-million-parameter character model
    Baby,
    /// The shape and the tokens of GPT-2 124M
    Gpt2,
    /// A teaching step: it sees one character
    Bigram,
    /// A teaching step: one attention head, and no MLP
    OneHead,
}

/// GPT-2's block, trained with AdamW on random windows.
const CLASSIC: &str = "--norm layer --positions learned --qk-norm false --activation gelu --tied true \
    --optimizer adamw --order random --short-windows 0 --dropout 0";
/// PyTorch's defaults, as the tutorials leave them.
const TUTORIAL: &str = "--lr 3e-4 --schedule constant --warmup 0 --beta2 0.999 --weight-decay 0.01 \
    --decay-vectors true --clip 0 --scaled-init false";

impl Preset {
    /// The flags, of which later ones override earlier ones.
    pub fn flags(self) -> impl Iterator<Item = &'static str> {
        let (optimizer, own) = match self {
            Self::Tiny => (
                "--lr 1e-3 --schedule cosine --warmup 100 --beta2 0.99 --weight-decay 0.1",
                "--layers 4 --heads 4 --width 128 --context 128 --dropout 0.1 --embedding-dropout 0.1 \
                 --batch 32 --steps 2000",
            ),
            Self::Tiny256 => (
                TUTORIAL,
                "--layers 4 --heads 4 --width 128 --context 256 --bias true --dropout 0.1 --embedding-dropout 0.1 \
                 --batch 32 --steps 3000",
            ),
            Self::Baby => (
                TUTORIAL,
                "--layers 6 --heads 6 --width 384 --context 256 --activation relu --bias true --head-bias true \
                 --tied false --dropout 0.2 --batch 64 --steps 5000",
            ),
            Self::Gpt2 => (
                "--lr 6e-4 --schedule cosine --warmup 200 --beta2 0.95 --weight-decay 0.1",
                "--layers 12 --heads 12 --width 768 --context 1024 --activation gelu-tanh --qkv-bias true --bias true \
                 --batch 8 --steps 5000",
            ),
            Self::Bigram => (
                "--lr 1e-2 --schedule linear --weight-decay 0",
                "--layers 0 --heads 1 --width 128 --context 64 --positions none --tied false --batch 64 --steps 1000",
            ),
            Self::OneHead => (
                TUTORIAL,
                "--layers 1 --heads 1 --width 384 --context 256 --hidden 0 --bias true --head-bias true --tied false \
                 --dropout 0.2 --batch 64 --steps 3000",
            ),
        };
        [CLASSIC, optimizer, own].into_iter().flat_map(str::split_whitespace)
    }
}
