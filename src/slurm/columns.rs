//! The tables of `sacct` and `sacctmgr`, whose columns are chosen by name, as in `JobID,State%20`.

use anyhow::{Result, bail};

use crate::output::safe;

const WIDEST: i32 = 10_000;

/// A column's title, and its usual width. With a negative width, its text is on the left.
pub(super) type Kind = (&'static str, i32);

#[derive(clap::Args)]
pub(super) struct Style {
    /// Print no header
    #[arg(short, long)]
    pub noheader: bool,
    /// End each field with |
    #[arg(short, long)]
    parsable: bool,
    /// Put | between the fields
    #[arg(short = 'P', long)]
    parsable2: bool,
    /// In place of |
    #[arg(long, default_value = "|")]
    delimiter: String,
}

pub(super) struct Columns<'a> {
    style: &'a Style,
    /// Each with its position among the kinds.
    chosen: Vec<(usize, Kind)>,
}

impl<'a> Columns<'a> {
    /// A name may be cut short, and then stands for the first kind that starts with it.
    pub fn new(format: &str, kinds: &[Kind], style: &'a Style) -> Result<Self> {
        let mut chosen = Vec::new();
        for item in format.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            let starts = |kind: &Kind| kind.0.to_lowercase().starts_with(&name.to_lowercase());
            let exact = kinds.iter().position(|kind| kind.0.eq_ignore_ascii_case(name));
            let Some(position) = exact.or(kinds.iter().position(starts)) else {
                let known = Vec::from_iter(kinds.iter().map(|kind| kind.0)).join(", ");
                bail!("Invalid field requested: \"{name}\"; there are {known}");
            };
            let width = width.parse().map_or(kinds[position].1, |width: i32| width.clamp(-WIDEST, WIDEST));
            chosen.push((position, (kinds[position].0, width)));
        }
        Ok(Self { style, chosen })
    }

    fn is_parsable(&self) -> bool {
        self.style.parsable || self.style.parsable2
    }

    pub fn header(&self) -> String {
        let rule =
            String::from_iter(self.chosen.iter().map(|(_, kind)| "-".repeat(kind.1.unsigned_abs() as usize) + " "));
        let titles = self.join(self.chosen.iter().map(|(_, kind)| kind.0.into()), "");
        match () {
            () if self.style.noheader => String::new(),
            () if self.is_parsable() => titles,
            () => format!("{titles}{rule}\n"),
        }
    }

    /// `value_of` takes the position of a kind.
    pub fn line(&self, value_of: impl Fn(usize) -> String) -> String {
        self.join(self.chosen.iter().map(|&(position, _)| safe(&value_of(position))), "+")
    }

    /// A text that is too long for its column ends in `mark`.
    fn join(&self, texts: impl Iterator<Item = String>, mark: &str) -> String {
        let Style { delimiter, parsable2, .. } = self.style;
        if self.is_parsable() {
            return Vec::from_iter(texts).join(delimiter) + if *parsable2 { "" } else { delimiter } + "\n";
        }
        let fit = |(mut text, &(_, (_, signed))): (String, &(usize, Kind))| {
            let width = signed.unsigned_abs() as usize;
            if width > 0 && text.chars().count() > width {
                text = text.chars().take(width - mark.len()).chain(mark.chars()).collect();
            }
            if signed < 0 { format!("{text:<width$} ") } else { format!("{text:>width$} ") }
        };
        texts.zip(&self.chosen).map(fit).chain(["\n".into()]).collect()
    }
}
