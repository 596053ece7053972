//! Copies a tree through an archive, as `cubelet cp` does: `copy SOURCE DESTINATION`.

use std::{env, io, path::PathBuf, thread};

fn main() -> io::Result<()> {
    let paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [source, destination] = paths.as_slice() else {
        return Err(io::Error::other("usage: copy SOURCE DESTINATION"));
    };
    let (mut reader, writer) = io::pipe()?;
    thread::scope(|scope| {
        let packing = scope.spawn(|| cubelet_guest::pack(source, writer));
        let unpacked = cubelet_guest::unpack(&mut reader, destination);
        io::copy(&mut reader, &mut io::sink())?;
        packing.join().expect("packing does not panic").and(unpacked)
    })
}
