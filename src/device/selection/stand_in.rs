//! Jobs of processes that each load a stand-in for NCCL, since NCCL's setup is for a whole process.

use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

use crate::config::CollectiveConfig;
use crate::global::Secret;
use crate::group::Orchestrator;

pub const SECRET: &str = "for tests only";

#[derive(Clone, Copy, PartialEq)]
pub enum Build {
    /// A file that does not load, which also hides any NCCL that the machine has.
    Missing,
    /// It lacks `ncclSetEncryption`.
    BeforeEncryption,
    WithoutTls,
    WithTls,
}

impl Build {
    fn bytes(self) -> Vec<u8> {
        static COMPILED: LazyLock<Vec<u8>> = LazyLock::new(compile);
        let mut bytes = COMPILED.clone();
        match self {
            Self::Missing => bytes.clear(),
            Self::BeforeEncryption => {
                let symbol = bytes.array_windows().position(|text| text == b"ncclSetEncryption");
                bytes[symbol.unwrap()] = b'_';
            }
            Self::WithoutTls => bytes.extend(b"NCCL was built without TLS support"),
            Self::WithTls => bytes.extend(b"libssl.so.3"),
        }
        bytes
    }
}

fn compile() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libnccl.so.2");
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "-Cstrip=symbols", "-Dwarnings"]);
    rustc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in/nccl.rs"));
    assert!(rustc.arg("-o").arg(&library).status().unwrap().success());
    fs::read(library).unwrap()
}

pub struct Job {
    commands: Vec<Command>,
    orchestrator: Orchestrator,
    pub folder: TempDir,
}

impl Job {
    /// Has a rank for each letter of `hosts`, which runs the test `rank`.
    pub fn new(hosts: &str, build: Build) -> Self {
        let orchestrator = Orchestrator::start("127.0.0.1:0", Secret::new(SECRET)).unwrap();
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("libnccl.so.2"), build.bytes()).unwrap();
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let libraries = [folder.path().into()].into_iter().chain(env::split_paths(&inherited));
        let libraries = env::join_paths(libraries).unwrap();
        let command = |(rank, host): (usize, char)| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["device::selection::tests::rank", "--exact", "--ignored", "--nocapture"]);
            command.current_dir(&folder).stdout(Stdio::piped()).stderr(Stdio::piped());
            command.env_clear().env("LD_LIBRARY_PATH", &libraries);
            command.env("NCCL_CONF_FILE", folder.path().join("nccl.conf"));
            command.envs([
                ("BURN_CCL_ADDR", orchestrator.address().to_string()),
                ("BURN_CCL_RANK", rank.to_string()),
                ("BURN_CCL_SIZE", hosts.len().to_string()),
                ("BURN_CCL_HOST", host.to_string()),
                ("BURN_CCL_SECRET", SECRET.into()),
                ("BURN_CCL_TIMEOUT", "20".into()),
            ]);
            command
        };
        Self { commands: hosts.chars().enumerate().map(command).collect(), orchestrator, folder }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.commands.iter_mut().for_each(|command| _ = command.env(name, value));
        self
    }

    /// The stand-in's source lists the faults.
    pub fn with_fault(mut self, rank: usize, fault: &str) -> Self {
        self.commands[rank].env("STAND_IN", fault);
        self
    }

    /// For asking for the job's status.
    pub fn config(&self) -> CollectiveConfig {
        let config = CollectiveConfig::default().with_secret(Secret::new(SECRET));
        config.with_global_address(self.orchestrator.address())
    }

    pub fn spawn(&mut self) -> Vec<Child> {
        self.commands.iter_mut().map(|command| command.spawn().unwrap()).collect()
    }

    pub fn run(mut self) -> Vec<Output> {
        self.spawn().into_iter().map(Output::of).collect()
    }
}

/// What a rank and its stand-in have printed.
#[derive(Debug)]
pub struct Output {
    /// The route with its reason, or the error.
    pub outcome: String,
    pub nccl_calls: Vec<String>,
    /// NCCL's, at the end, as `NET=Socket`.
    pub variables: Vec<String>,
    pub warnings: String,
}

impl Output {
    pub fn of(rank: Child) -> Self {
        let output = rank.wait_with_output().unwrap();
        let [text, warnings] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(output.status.success(), "{text}{warnings}");
        let after =
            |mark| text.lines().filter_map(move |line| Some(line.split_once(mark)?.1.into()));
        Self {
            outcome: after("outcome: ").next().unwrap(),
            nccl_calls: after("nccl: ").collect(),
            variables: after("variable: NCCL_").collect(),
            warnings,
        }
    }

    /// The arguments of each call of that name.
    pub fn calls(&self, name: &str) -> Vec<&str> {
        self.nccl_calls.iter().filter_map(|call| Some(call.strip_prefix(name)?.trim())).collect()
    }
}
