//! Results as Markdown tables, which `scripts/bench` copies into the docs.

use std::fs;
use std::path::Path;

/// A table that prints each row as it comes.
#[derive(Debug)]
pub struct Table {
    name: &'static str,
    text: String,
}

impl Table {
    /// A table for the place in the docs that is marked `<!-- table: NAME -->`.
    pub fn new(name: &'static str, headings: &[&str]) -> Self {
        println!("\n{name}");
        let mut table = Self { name, text: String::new() };
        table.row(headings);
        table.row(&vec!["---"; headings.len()]);
        table
    }

    /// Adds a row.
    pub fn row(&mut self, cells: &[impl AsRef<str>]) {
        let cells: Vec<_> = cells.iter().map(AsRef::as_ref).collect();
        let line = format!("| {} |\n", cells.join(" | "));
        print!("{line}");
        self.text += &line;
    }

    /// Writes `target/tables/NAME.md`.
    pub fn save(&self) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/tables");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(self.name).with_extension("md"), &self.text).unwrap();
    }
}

/// A measurement to about three digits.
pub fn figure(value: f64) -> String {
    let decimals = [10.0, 100.0].iter().filter(|bound| value < **bound).count();
    format!("{value:.decimals$}")
}

/// `a / b`, as in "2.41x".
pub fn ratio(a: f64, b: f64) -> String {
    format!("{}x", figure(a / b))
}
