//! Compiles and loads kernels when they are first launched.

use std::collections::{HashMap, HashSet};
use std::thread;
use std::vec::Vec;

use super::driver::{Function, Library};
use super::launch::Kernel;
use super::module::Module;
use super::{Card, Result, compile};

#[derive(Default)]
pub struct Loader {
    functions: HashMap<Kernel, Function>,
    libraries: HashMap<Module, Library>,
}

impl Loader {
    /// Loads those of `kernels` that are new. Their modules compile in parallel.
    pub fn load(&mut self, kernels: impl Iterator<Item = Kernel>, card: &Card) -> Result<()> {
        let kernels: HashSet<Kernel> = kernels.filter(|kernel| !self.functions.contains_key(kernel)).collect();
        let modules: HashSet<Module> =
            kernels.iter().map(|kernel| kernel.module).filter(|module| !self.libraries.contains_key(module)).collect();
        thread::scope(|scope| {
            let start = |&module| (module, scope.spawn(move || compile::cubin(module, card.capability)));
            for (module, compiler) in modules.iter().map(start).collect::<Vec<_>>() {
                let cubin = compiler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                self.libraries.insert(module, Library::load(&cubin)?);
            }
            Ok(())
        })?;
        for kernel in kernels {
            self.functions.insert(kernel, self.libraries[&kernel.module].load_function(kernel, card)?);
        }
        Ok(())
    }

    /// It must have been loaded.
    pub fn get_function(&self, kernel: &Kernel) -> Function {
        self.functions[kernel]
    }
}
