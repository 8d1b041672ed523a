//! Packs the model on the desktop, so that the device needs no parser.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

const MODEL: &str = "../shakespeare.safetensors";

fn main() -> Result<(), Box<dyn Error>> {
    let image = gpt_core::Image::from_safetensors(&fs::read(MODEL)?)?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("model.image"), image.as_bytes())?;
    // It would name the handlers of the device's interrupts.
    fs::write(Path::new(&env::var("OUT_DIR")?).join("device.x"), "")?;
    println!("cargo::rustc-link-search={}", env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed={MODEL}\ncargo::rerun-if-changed=memory.x");
    println!("cargo::rustc-link-search={}\ncargo::rustc-link-arg=-Tlink.x", env::var("CARGO_MANIFEST_DIR")?);
    Ok(())
}
