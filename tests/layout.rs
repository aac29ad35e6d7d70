//! The source keeps to its layout, which docs/design.md describes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Each imports only from those before it.
const LAYERS: [&str; 12] = [
    "sync", "quota", "clock", "verdict", "word", "wait", "local", "limiter", "io", "redis", "http",
    "store",
];

/// Every file under `src`, with its code: no comments, and no unit tests.
fn sources() -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut files, mut paths) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
            let code: Vec<_> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
            files.insert(path.strip_prefix(&root).unwrap().to_owned(), code.join("\n"));
        }
    }
    files
}

/// The files that `code` names, as `crate::a::b::Item` or `super::b::Item`.
fn imports(file: &Path, code: &str, all: &BTreeMap<PathBuf, String>) -> BTreeSet<PathBuf> {
    let folder = file.parent().unwrap();
    // `a::{b, c}` names both `a::b` and `a::c`.
    let mut flat = String::new();
    for statement in code.split(';') {
        match statement.split_once("::{").filter(|(start, _)| start.contains("use ")) {
            Some((start, list)) => {
                list.split(',')
                    .filter(|name| name.trim() != "}")
                    .for_each(|name| flat += &format!("{start}::{} ", name.trim()));
            }
            None => flat += &format!("{statement} "),
        }
    }
    let paths = flat.split(|c: char| !(c.is_alphanumeric() || "_:".contains(c)));
    let resolve = |path: &str| {
        let (start, rest) = path.split_once("::")?;
        let mut at = match start {
            "crate" => PathBuf::new(),
            "super" => folder.to_owned(),
            _ if file.ends_with("mod.rs") => {
                return Some(folder.join(start).with_extension("rs"))
                    .filter(|child| all.contains_key(child));
            }
            _ => return None,
        };
        for segment in rest.split("::") {
            if all.contains_key(&at.join(segment).with_extension("rs")) {
                return Some(at.join(segment).with_extension("rs"));
            } else if !all.contains_key(&at.join(segment).join("mod.rs")) {
                break;
            }
            at.push(segment);
        }
        Some(if at.as_os_str().is_empty() { "lib.rs".into() } else { at.join("mod.rs") })
    };
    paths.filter_map(resolve).filter(|import| import != file).collect()
}

#[test]
fn each_layer_imports_only_from_those_before_it() {
    let all = sources();
    let layer = |file: &Path| {
        let top = Path::new(file.iter().next().unwrap()).file_stem().unwrap();
        LAYERS.iter().position(|layer| *layer == top).unwrap_or(LAYERS.len())
    };
    for (file, code) in &all {
        for import in imports(file, code, &all) {
            assert!(layer(&import) <= layer(file), "{file:?} imports {import:?}");
        }
    }
}

#[test]
fn no_files_import_each_other() {
    let all = sources();
    let mut left: BTreeMap<_, _> =
        all.iter().map(|(file, code)| (file.clone(), imports(file, code, &all))).collect();
    assert!(left[Path::new("word/clocked.rs")].contains(Path::new("word/slots.rs")));
    // A file that imports none of those left, or that none of them imports, is in no cycle.
    while let Some(free) = left.iter().find_map(|(file, imports)| {
        let imported = left.values().any(|imports| imports.contains(file));
        (!imported || imports.iter().all(|import| !left.contains_key(import))).then(|| file.clone())
    }) {
        left.remove(&free);
    }
    assert!(left.is_empty(), "there is a cycle among {:?}", left.keys());
}

#[test]
fn one_name_is_one_type() {
    let mut seen = BTreeMap::new();
    for (file, code) in sources() {
        for line in code.lines().filter(|line| !line.starts_with(' ')) {
            let mut words = line.split([' ', '<', '(', ';', ':']);
            if words.any(|word| ["struct", "enum", "trait", "type"].contains(&word)) {
                let name = words.next().unwrap().to_owned();
                let other = seen.insert(name.clone(), file.clone());
                assert!(other.is_none(), "{name} is in {file:?} and in {other:?}");
            }
        }
    }
    assert!(seen.contains_key("TokenBucket"));
}
