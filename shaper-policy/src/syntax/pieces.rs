//! Cuts a long TOML text into pieces that are cheap to parse.
//!
//! The parser holds every token and value of its input at once, which can take a hundred times the
//! size of the text. So it gets a few thousand sections at a time, with long lists taken out.

use foldhash::HashMap;
use toml_parser::{
    Source, Span,
    lexer::{Lexer, TokenKind},
};

/// A piece with this many tokens ends ahead of the next `[[section]]`.
const ENOUGH_TOKENS: usize = 50_000;
const MOST_TOKENS: usize = 1_000_000;
const SHORTEST_RUN: usize = 16;

#[derive(Default)]
pub struct Piece {
    pub text: String,
    /// Each run of plain values in an array is cut down to its first. These are the whole runs,
    /// with spaces between the values, by the offset of that first value in the file.
    pub runs: HashMap<usize, String>,
    /// Offsets in `text` and in the file, from which on the two are the same.
    seams: Vec<(usize, usize)>,
}

impl Piece {
    pub fn offset_in_file(&self, offset: usize) -> usize {
        let (ours, theirs) = self.seams[self.seams.partition_point(|seam| seam.0 <= offset) - 1];
        theirs + (offset - ours)
    }
}

/// A section has too many tokens by this offset.
pub struct TooLong(pub usize);

pub struct Pieces<'a> {
    file: &'a str,
    lexer: Lexer<'a>,
    /// How much of the file has been copied into pieces, or left out of them.
    done: usize,
}

/// Plain values in a row, each with a comma after it.
#[derive(Default)]
struct Run {
    values: String,
    len: usize,
    first: Span,
    end: usize,
    tokens_before: usize,
}

/// The place for a value after a `[` or a comma.
enum Slot<'a> {
    None,
    Open,
    Filled(Span, &'a str),
}

impl<'a> Pieces<'a> {
    pub fn of(file: &'a str) -> Self {
        Self { file, lexer: Source::new(file).lex(), done: 0 }
    }

    fn copy_up_to(&mut self, end: usize, piece: &mut Piece) {
        piece.seams.push((piece.text.len(), self.done));
        piece.text += &self.file[self.done..end];
        self.done = end;
    }

    fn finish(&mut self, run: &mut Run, piece: &mut Piece) {
        if run.len >= SHORTEST_RUN {
            self.copy_up_to(run.first.end(), piece);
            self.done = run.end;
            piece.runs.insert(run.first.start(), std::mem::take(&mut run.values));
        }
        run.values.clear();
        run.len = 0;
    }
}

impl Iterator for Pieces<'_> {
    type Item = Result<Piece, TooLong>;

    fn next(&mut self) -> Option<Self::Item> {
        let (mut piece, mut run, mut slot) = (Piece::default(), Run::default(), Slot::None);
        let mut tokens = 0;
        loop {
            let token = self.lexer.next()?;
            let (kind, span) = (token.kind(), token.span());
            tokens += 1;
            if tokens > MOST_TOKENS {
                return Some(Err(TooLong(span.start())));
            }
            let is_full = tokens > ENOUGH_TOKENS && kind == TokenKind::Newline;
            if kind == TokenKind::Eof || (is_full && starts_section(&self.file[span.end()..])) {
                self.finish(&mut run, &mut piece);
                self.copy_up_to(span.end(), &mut piece);
                return Some(Ok(piece));
            }
            slot = match (kind, slot) {
                (TokenKind::Whitespace | TokenKind::Newline | TokenKind::Comment, slot) => slot,
                (TokenKind::Comma, Slot::Filled(span, value)) => {
                    tokens = run.push(span, value, tokens);
                    Slot::Open
                }
                (_, Slot::Open)
                    if let Some(value) = plain(kind, &self.file[span.start()..span.end()]) =>
                {
                    Slot::Filled(span, value)
                }
                _ => {
                    self.finish(&mut run, &mut piece);
                    let opens = matches!(kind, TokenKind::Comma | TokenKind::LeftSquareBracket);
                    if opens { Slot::Open } else { Slot::None }
                }
            };
        }
    }
}

impl Run {
    /// Takes the count of the piece's tokens, and gives what is left of it once the run is cut down.
    fn push(&mut self, span: Span, value: &str, tokens: usize) -> usize {
        if self.len == 0 {
            (self.first, self.tokens_before) = (span, tokens);
        }
        self.values.extend([value, " "]);
        (self.len, self.end) = (self.len + 1, span.end());
        if self.len >= SHORTEST_RUN { self.tokens_before } else { tokens }
    }
}

fn starts_section(text: &str) -> bool {
    text.trim_start_matches([' ', '\t']).starts_with("[[")
}

/// The value of a token that is sound, and means just what it spells.
fn plain(kind: TokenKind, text: &str) -> Option<&str> {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    let value = match kind {
        TokenKind::BasicString => inside('"')?,
        TokenKind::LiteralString => inside('\'')?,
        TokenKind::Atom if text.bytes().all(|byte| byte.is_ascii_digit()) => {
            return (text == "0" || !text.starts_with('0')).then_some(text);
        }
        _ => return None,
    };
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\\,;".contains(&byte);
    (!value.is_empty() && value.bytes().all(is_plain)).then_some(value)
}
