//! Cuts what a rank writes into the pieces that are passed on.

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 16 << 20;

pub struct Lines {
    /// Goes before each line, and before each redrawing of one. Without it, the bytes are unchanged.
    mark: Option<String>,
    /// Whether an unfinished line waits for its end, so that other ranks' lines cannot cut into it.
    waits_for_end: bool,
    pending: Vec<u8>,
    /// Whether the unfinished line has a carriage return, as a progress bar has. It must not wait.
    is_redrawn: bool,
    /// The last byte that the rank has written.
    last: u8,
}

pub struct Piece {
    pub bytes: Vec<u8>,
    /// Whether it ends in a line that is still to be continued or redrawn.
    pub is_open: bool,
}

impl Lines {
    pub fn new(mark: Option<String>, waits_for_end: bool) -> Self {
        Self { mark, waits_for_end, pending: Vec::new(), is_redrawn: false, last: b'\n' }
    }

    /// Returns what can be passed on now.
    pub fn push(&mut self, bytes: &[u8]) -> Piece {
        let mut whole_lines = 0;
        for part in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let needs_mark = match (self.last, part) {
                (_, b"\r") | (b'\r', b"\n") => false,
                (last, _) => matches!(last, b'\n' | b'\r'),
            };
            if let Some(mark) = self.mark.as_ref().filter(|_| needs_mark) {
                self.pending.extend(mark.as_bytes());
            }
            self.pending.extend(part);
            self.last = part[part.len() - 1];
            match self.last {
                b'\n' => (whole_lines, self.is_redrawn) = (self.pending.len(), false),
                b'\r' => self.is_redrawn = true,
                _ => {}
            }
        }
        let is_too_long = self.pending.len() - whole_lines > MAX_LINE_BYTES;
        if self.is_redrawn || !self.waits_for_end || is_too_long {
            return Piece { bytes: std::mem::take(&mut self.pending), is_open: self.last != b'\n' };
        }
        Piece { bytes: self.pending.drain(..whole_lines).collect(), is_open: false }
    }

    pub fn finish(mut self) -> Piece {
        if self.mark.is_some() && self.last != b'\n' {
            self.pending.push(b'\n');
        }
        Piece { bytes: self.pending, is_open: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(mark: Option<&str>, writes: &[&str]) -> Vec<String> {
        let mut lines = Lines::new(mark.map(Into::into), true);
        let mut pieces: Vec<_> = writes.iter().map(|text| lines.push(text.as_bytes())).collect();
        pieces.push(lines.finish());
        pieces.into_iter().map(|piece| String::from_utf8(piece.bytes).unwrap()).collect()
    }

    #[test]
    fn a_line_waits_for_its_end_unless_it_is_redrawn() {
        assert_eq!(pieces(None, &["a", "b\nc", "\r\nd"]), ["", "ab\n", "c\r\n", "d"]);
        assert_eq!(pieces(None, &["\r1", "%", "\r2\na"]), ["\r1", "%", "\r2\n", "a"]);
        assert_eq!(pieces(None, &["1\r", "2\r"]), ["1\r", "2\r", ""]);
    }

    #[test]
    fn marks_do_not_depend_on_where_the_writes_end() {
        let text = "a\n\nb\r\n\r1\r2\rdone\nend";
        for at in 0..text.len() {
            let writes = [&text[..at], &text[at..]];
            assert_eq!(pieces(None, &writes).concat(), text);
            assert_eq!(pieces(Some(">"), &writes).concat(), ">a\n>\n>b\r\n\r>1\r>2\r>done\n>end\n");
        }
    }
}
