//! The lines of `squeue` and `sinfo`, after a format such as `%.18i %t` or `JobID:10,State`.

use crate::output::safe;

const WIDEST: usize = 1_000;
/// The width of a field that is chosen by name.
const USUAL_WIDTH: usize = 20;

/// A field's letter, its name and its title.
pub(super) type Names = (char, &'static str, &'static str);

enum Piece {
    Text(String),
    /// `field` is a position among the names.
    Column {
        field: usize,
        names: Names,
        width: usize,
        is_right: bool,
    },
}

pub(super) struct Format(Vec<Piece>);

/// Reads `[.][WIDTH]`. Gives the width if there is one, whether there is a dot, and the rest.
fn size_in(text: &str) -> (Option<usize>, bool, &str) {
    let bare = text.strip_prefix('.').unwrap_or(text);
    let (digits, rest) = bare.split_at(bare.find(|c: char| !c.is_ascii_digit()).unwrap_or(bare.len()));
    ((!digits.is_empty()).then(|| digits.parse().unwrap_or(WIDEST).min(WIDEST)), bare.len() < text.len(), rest)
}

impl Format {
    pub fn by_letter(mut rest: &str, known: &[Names]) -> Result<Self, String> {
        let mut pieces = Vec::new();
        while let Some((before, after)) = rest.split_once('%') {
            let (width, is_right, tail) = size_in(after);
            let letter = tail.chars().next().ok_or("the format ends before the letter of a field")?;
            let piece = match known.iter().position(|names| names.0 == letter) {
                Some(field) => Piece::Column { field, names: known[field], width: width.unwrap_or(0), is_right },
                None if letter == '%' => Piece::Text("%".into()),
                None => {
                    let letters = Vec::from_iter(known.iter().map(|names| format!("%{}", names.0))).join(" ");
                    return Err(format!("there is no field %{letter}; there are {letters}"));
                }
            };
            pieces.extend([Piece::Text(before.into()), piece]);
            rest = &tail[letter.len_utf8()..];
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Self(pieces))
    }

    /// Each field is `NAME[:[.][WIDTH][SUFFIX]]`.
    pub fn by_name(fields: &str, known: &[Names]) -> Result<Self, String> {
        let mut pieces = Vec::new();
        for item in fields.split(',').filter(|item| !item.is_empty()) {
            let (name, size) = item.split_once(':').map_or((item, None), |(name, size)| (name, Some(size_in(size))));
            let Some(field) = known.iter().position(|names| names.1.eq_ignore_ascii_case(name.trim())) else {
                let names = Vec::from_iter(known.iter().map(|names| names.1)).join(", ");
                return Err(format!("there is no field {name}; there are {names}"));
            };
            let (width, is_right, suffix) = size.unwrap_or((Some(USUAL_WIDTH), false, ""));
            let column = Piece::Column { field, names: known[field], width: width.unwrap_or(0), is_right };
            pieces.extend([column, Piece::Text(suffix.into())]);
        }
        Ok(Self(pieces))
    }

    pub fn fields(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|piece| if let Piece::Column { field, .. } = piece { Some(*field) } else { None })
    }

    pub fn header(&self) -> String {
        self.fill(|_, names| names.2.into())
    }

    pub fn line(&self, value_of: impl Fn(usize) -> String) -> String {
        self.fill(|field, _| safe(&value_of(field)))
    }

    fn fill(&self, text_of: impl Fn(usize, Names) -> String) -> String {
        let show = |piece: &Piece| match *piece {
            Piece::Text(ref text) => text.clone(),
            Piece::Column { field, names, width, is_right } => {
                // An id that was cut short would name another job.
                let is_cut = width > 0 && !names.2.ends_with("ID");
                let text =
                    String::from_iter(text_of(field, names).chars().take(if is_cut { width } else { usize::MAX }));
                if is_right { format!("{text:>width$}") } else { format!("{text:<width$}") }
            }
        };
        self.0.iter().map(show).collect()
    }
}
