//! How to name the shim to the dynamic loader.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// The variables that make a program load the shim at the absolute path `shim` from any folder.
///
/// `preload` and `library_path` are the present values of `LD_PRELOAD` and `LD_LIBRARY_PATH`. An
/// entry for the shim is replaced where it stands, and otherwise the shim goes first.
pub fn variables(
    shim: &Path,
    preload: &[u8],
    library_path: &[u8],
) -> Vec<(&'static str, OsString)> {
    let name = shim.file_name().unwrap_or_default().as_bytes();
    let mut variables = Vec::new();
    let mut ours = shim.as_os_str().as_bytes();
    // LD_PRELOAD is split at spaces, with no way to escape one. LD_LIBRARY_PATH is not.
    if let Some(folder) = shim.parent().filter(|_| ours.contains(&b' ')) {
        let mut folders = vec![folder.as_os_str().as_bytes()];
        folders.extend(Some(library_path).filter(|path| !path.is_empty()));
        variables.push(("LD_LIBRARY_PATH", OsString::from_vec(folders.join(&b':'))));
        ours = name;
    }
    let is_ours = |entry: &[u8]| entry.rsplit(|&byte| byte == b'/').next() == Some(name);
    let entries = preload.split(|byte| b": ".contains(byte)).filter(|entry| !entry.is_empty());
    let mut entries: Vec<_> =
        entries.map(|entry| if is_ours(entry) { ours } else { entry }).collect();
    if !entries.contains(&ours) {
        entries.insert(0, ours);
    }
    variables.push(("LD_PRELOAD", OsString::from_vec(entries.join(&b':'))));
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_preloads_keep_their_place() {
        let preload = |now: &str| variables(Path::new("/l/libmemshim.so"), now.as_bytes(), b"");
        assert_eq!(
            preload("a.so ./libmemshim.so"),
            [("LD_PRELOAD", "a.so:/l/libmemshim.so".into())]
        );
        assert_eq!(preload("a.so"), [("LD_PRELOAD", "/l/libmemshim.so:a.so".into())]);
    }

    #[test]
    fn a_folder_with_a_space_goes_on_the_search_path() {
        assert_eq!(
            variables(Path::new("/my lib/libmemshim.so"), b"", b"/x"),
            [("LD_LIBRARY_PATH", "/my lib:/x".into()), ("LD_PRELOAD", "libmemshim.so".into())]
        );
    }
}
