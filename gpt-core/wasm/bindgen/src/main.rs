//! `bindgen MODULE FOLDER` writes `gpt.js`, `gpt.d.ts` and `gpt_bg.wasm`, as `wasm-bindgen --target web` does.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, module, folder] =
        Vec::from_iter(std::env::args()).try_into().map_err(|_| "usage: bindgen MODULE FOLDER")?;
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    bindgen.input_path(module).out_name("gpt").web(true)?.typescript(true).omit_default_module_path(false);
    Ok(bindgen.remove_name_section(true).remove_producers_section(true).generate(folder)?)
}
