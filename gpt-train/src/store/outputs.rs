//! The model, its state, the log and the report.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpt_core::{Description, Destination, Dtype, ModelFile};

use super::{Checkpoint, Progress, Spool};
use crate::events::{Event, LOG_START};
use crate::flags::TrainFlags;
use crate::show::Console;
use crate::snapshot::StateSource;

pub struct Outputs<'a> {
    flags: &'a TrainFlags,
    inputs: &'a [PathBuf],
    console: &'a Console,
    model: Destination,
    state: Destination,
    report: Option<Destination>,
    /// Until the log is opened. A pipe or a terminal, such as /dev/stdout, has none.
    log_destination: Option<Destination>,
    log: Option<File>,
}

impl<'a> Outputs<'a> {
    /// Checks every path, and touches none.
    pub fn claim(flags: &'a TrainFlags, inputs: &'a [PathBuf], console: &'a Console) -> Result<Self> {
        let claim = |path: &Path| Destination::claim(path, inputs, flags.overwrite).with_context(|| cannot_write(path));
        let is_init =
            flags.init.as_ref().is_some_and(|init| same_file::is_same_file(init, &flags.out).unwrap_or(false));
        ensure!(
            !is_init,
            "cannot write {}: it is one of the inputs; name the new model with --out",
            flags.out.display()
        );
        let (model, state) = (claim(&flags.out)?, claim(&Checkpoint::path_for(&flags.out))?);
        let step_of = |input: &PathBuf| input.to_str()?.rsplit_once(".step-")?.1.split('.').next()?.parse().ok();
        for step in inputs.iter().filter_map(step_of).filter(|_| flags.keep_all) {
            claim(&path_of_step(&model, step))?;
        }
        let report = flags.report.as_deref().map(claim).transpose()?;
        let log_destination = flags.log.as_deref().filter(|path| !is_stream(path)).map(claim).transpose()?;
        let all: Vec<_> = [&model, &state].into_iter().chain(&report).chain(&log_destination).collect();
        for (index, one) in all.iter().enumerate() {
            let is_alone = !all[..index].iter().any(|other| other.is_same(one));
            ensure!(is_alone, "two outputs are the same file, {}", one.path().display());
        }
        Ok(Self { flags, inputs, console, model, state, report, log_destination, log: None })
    }

    /// Takes over the state of the run that is resumed, and its model if nobody has replaced that.
    pub fn adopt(&mut self, progress: &mut Progress) -> Result<()> {
        self.state.set_replaceable(true);
        // Windows would not let the next state replace a file that is still open.
        if let Some(best) = progress.best.as_mut().and_then(|best| best.file.as_mut()) {
            *best = self.spool(|to| Ok(best.each_chunk(|chunk| to.write_all(chunk))?))?;
        }
        // A run that was killed right after it saved its state may or may not have written that state's best model.
        let own = [progress.written, progress.best.as_ref().and_then(|best| best.file.as_ref()?.hash(0).ok())];
        progress.written = hash_of(self.model.path()).filter(|&hash| own.contains(&Some(hash)));
        if progress.written.is_some() {
            self.model.set_replaceable(true);
        }
        Ok(())
    }

    /// The lock must be held.
    pub fn remove_drafts(&self) {
        // What cannot be removed does no harm.
        self.model.remove_drafts().and_then(|()| self.state.remove_drafts()).ok();
    }

    /// A resumed run appends to its log, but to no other file.
    pub fn open_log(&mut self, is_resumed: bool) -> Result<()> {
        let Some(path) = &self.flags.log else { return Ok(()) };
        let is_log = || {
            File::open(path)
                .and_then(|file| std::io::read_to_string(file.take(LOG_START.len() as u64)))
                .is_ok_and(|start| start == LOG_START)
        };
        self.log = Some(match self.log_destination.take().filter(|_| !(is_resumed && is_log())) {
            Some(mut destination) => write(&mut destination, self.console, |_| Ok(()))?,
            None => File::options().append(true).create(true).open(path).with_context(|| cannot_write(path))?,
        });
        Ok(())
    }

    pub fn log(&mut self, event: Event) -> Result<()> {
        let (Some(path), Some(file)) = (&self.flags.log, &mut self.log) else { return Ok(()) };
        file.write_all((serde_json::to_string(&event)? + "\n").as_bytes()).with_context(|| cannot_write(path))
    }

    /// The model of `source` as a file, which is not in its place yet.
    pub fn spool_model(&self, description: &Description, source: &mut impl StateSource) -> Result<Spool> {
        let file = self
            .spool(|to| Ok(ModelFile::write(description, source, Dtype::F32, &mut |bytes| Ok(to.write_all(bytes)?))?));
        source.check_device().and(file)
    }

    fn spool(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Spool> {
        Spool::write(&self.model.folder(), fill).with_context(|| cannot_write(self.model.path()))
    }

    /// `written` is the hash of the file that is there, if this run wrote it.
    pub fn save_model(&mut self, model: &Spool, written: &mut Option<u64>) -> Result<()> {
        let hash = Some(model.hash(0)?);
        if *written != hash {
            copy(&mut self.model, self.console, model)?;
            *written = hash;
        }
        Ok(())
    }

    /// Has the next model keep the file that is in its way, even with `--overwrite`.
    pub fn spare_model(&mut self) {
        self.model.set_replaceable(false);
    }

    /// Writes `model.step-000250.safetensors`, unless a run that was killed wrote the same there.
    pub fn save_model_of_step(&self, model: &Spool, step: usize) -> Result<()> {
        let path = path_of_step(&self.model, step);
        if hash_of(&path) != Some(model.hash(0)?) {
            let claimed = Destination::claim(&path, self.inputs, self.flags.overwrite);
            copy(&mut claimed.with_context(|| cannot_write(&path))?, self.console, model)?;
        }
        Ok(())
    }

    pub fn save_state(&mut self, checkpoint: &Checkpoint, source: &mut impl StateSource) -> Result<()> {
        write(&mut self.state, self.console, |to| checkpoint.write(source, to)).map(drop)
    }

    /// Makes the page only if one was asked for.
    pub fn save_report(&mut self, page: impl FnOnce() -> Result<String>) -> Result<()> {
        let Some(report) = &mut self.report else { return Ok(()) };
        write(report, self.console, |to| Ok(to.write_all(page()?.as_bytes())?)).map(drop)
    }
}

/// `/dev/stdout` is a stream even where it leads to a file.
fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
        || (path.starts_with("/dev") && path.is_symlink())
}

fn path_of_step(model: &Destination, step: usize) -> PathBuf {
    model.tagged_path(format_args!("step-{step:06}"))
}

fn hash_of(path: &Path) -> Option<u64> {
    File::open(path).and_then(Spool::whole).and_then(|file| file.hash(0)).ok()
}

fn copy(destination: &mut Destination, console: &Console, model: &Spool) -> Result<File> {
    write(destination, console, |to| Ok(model.each_chunk(|chunk| to.write_all(chunk))?))
}

fn write(
    destination: &mut Destination,
    console: &Console,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<File> {
    let (file, kept) = destination.write_with(fill).with_context(|| cannot_write(destination.path()))?;
    if let Some(kept) = kept {
        console.say(format_args!("kept the earlier {} as {}", destination.path().display(), kept.display()));
    }
    Ok(file)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
