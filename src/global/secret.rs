//! The secret that admits a process to a job.

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::Path;
use std::{env, fmt, fs};

use crate::error::{CollectiveError, Result};

/// In bytes.
const SHORTEST: usize = 16;

/// What a process must know to join a job. It is never sent, and never shown by `Debug`.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    /// A secret of the caller's choosing. Someone who can watch the network can try guesses at
    /// leisure, so make it long and random. Beyond loopback, one of under 16 bytes is refused.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// A fresh secret of 256 bits.
    pub fn generate() -> Result<Self> {
        Ok(Self::of_bytes(&random::<32>()?))
    }

    fn of_bytes(bytes: &[u8]) -> Self {
        Self(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// A secret of 256 bits for another protocol, which does not give this one away.
    pub(crate) fn derive(&self, purpose: &str) -> Self {
        let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &self.key());
        Self::of_bytes(ring::hmac::sign(&key, purpose.as_bytes()).as_ref())
    }

    /// `BURN_CCL_SECRET`, or else the contents of `~/.burn-ccl/secret`, which is made on first use.
    pub fn from_env() -> Result<Self> {
        if let Some(text) = env::var_os("BURN_CCL_SECRET").filter(|text| !text.is_empty()) {
            let not_text = |_| CollectiveError::Config("BURN_CCL_SECRET is not UTF-8".into());
            return text.into_string().map(Self).map_err(not_text);
        }
        let no_home =
            || CollectiveError::Config("there is no home folder: set BURN_CCL_SECRET".into());
        let path = env::home_dir().ok_or_else(no_home)?.join(".burn-ccl").join("secret");
        Self::load_or_create(&path).map_err(|error| {
            let action = format!("use {} (BURN_CCL_SECRET would replace it)", path.display());
            CollectiveError::system(action, error)
        })
    }

    /// The text, for passing to another process.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Refuses a short secret for connections to or from `ip`, unless they stay on this host.
    pub(crate) fn check_for(&self, ip: IpAddr) -> Result<()> {
        if self.0.len() >= SHORTEST || ip.to_canonical().is_loopback() {
            return Ok(());
        }
        Err(CollectiveError::Config(format!(
            "the secret (BURN_CCL_SECRET) is too short for a job that listens beyond loopback, where \
             a recorded handshake lets anyone guess it: use {SHORTEST} or more random characters, \
             such as those of `openssl rand -hex 16`"
        )))
    }

    fn load_or_create(path: &Path) -> io::Result<Self> {
        if !path.exists() {
            let folder = path.parent().expect("the path has a folder");
            fs::create_dir_all(folder)?;
            // Private from the start, and complete before it gets its name: many ranks race here.
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            writeln!(file, "{}", Self::generate().map_err(io::Error::other)?.0)?;
            file.as_file().sync_all()?;
            match file.persist_noclobber(path) {
                Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(lost.error);
                }
                _ => {}
            }
        }
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&fs::metadata(path)?) & 0o077 != 0 {
            return Err(io::Error::other("other users have access to it; run `chmod 600` on it"));
        }
        match fs::read_to_string(path)?.trim_start_matches('\u{feff}').trim() {
            "" => Err(io::Error::other("it is empty; delete it to get a new one")),
            text => Ok(Self::new(text)),
        }
    }

    pub(super) fn key(&self) -> [u8; 32] {
        let digest = ring::digest::digest(&ring::digest::SHA256, self.0.as_bytes());
        digest.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }
}

/// Never 0.
pub(crate) fn random_id() -> Result<u64> {
    Ok(u64::from_le_bytes(random()?) | 1)
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| {
        let other = || io::Error::other(error.to_string());
        let cause = error.raw_os_error().map_or_else(other, io::Error::from_raw_os_error);
        CollectiveError::system("get random bytes", cause)
    })?;
    Ok(bytes)
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn racing_ranks_get_one_private_file() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("new/secret");
        let secrets = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(|| Secret::load_or_create(&path).unwrap()))
                .map(|t| t.join().unwrap())
        });
        assert!(secrets.iter().all(|secret| *secret == secrets[0] && secret.0.len() == 64));

        fs::write(&path, "\u{feff}typed by hand\r\n").unwrap();
        assert_eq!(Secret::load_or_create(&path).unwrap().expose(), "typed by hand");
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(Secret::load_or_create(&path).unwrap_err().to_string().contains("chmod 600"));
    }
}
