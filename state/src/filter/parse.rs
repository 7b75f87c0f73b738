//! The grammar of conditions. Every parser takes the spaces behind what it reads.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use millrace_model::batch::TAG_HEADER;
use winnow::ascii::{digit1, multispace0};
use winnow::combinator::{
    alt, cut_err, delimited, eof, fail, opt, preceded, repeat, separated, terminated,
};
use winnow::error::{ContextError, ErrMode};
use winnow::prelude::*;
use winnow::token::{none_of, one_of, take_while};

use super::condition::{Condition, Operand, Search, Whole};
use super::number::Number;

/// For parentheses and `NOT` within each other.
pub const DEPTH_MAX: usize = 32;
/// For the comparisons of one condition. A whole `IN` list is one.
pub const COMPARISONS_MAX: usize = 128;
/// For the different headers that one condition names.
pub const NAMES_MAX: usize = 32;

const KEYWORDS: [&str; 6] = ["AND", "OR", "NOT", "IS", "IN", "BETWEEN"];

/// The innermost context of an error says what is wrong.
type Failure = ErrMode<ContextError<&'static str>>;
type Parsed<T> = Result<T, Failure>;

/// The condition and whether release 0.1.0 could parse it, or why `sql` is not one.
pub(super) fn condition(sql: &str) -> Result<(Whole, bool), String> {
    let grammar = Grammar::default();
    let mut rest = sql.trim_start();
    let parsed = grammar.any(&mut rest, 0).and_then(|condition| {
        expect(eof, "expected AND, OR or the end").parse_next(&mut rest)?;
        Ok(condition)
    });
    let problem = match parsed {
        Ok(condition) => {
            let whole = Whole {
                condition,
                names: grammar.names.take(),
                searches: grammar.searches.take(),
            };
            return Ok((whole, !grammar.has_new_syntax.get()));
        }
        Err(ErrMode::Cut(error) | ErrMode::Backtrack(error)) => error.context().next().copied(),
        Err(ErrMode::Incomplete(_)) => None,
    };
    let (problem, at) = (problem.unwrap_or("bad syntax"), sql.len() - rest.len());
    Err(format!("{problem} at byte {at}"))
}

#[derive(Default)]
struct Grammar {
    names: RefCell<Vec<String>>,
    searches: RefCell<Vec<Search>>,
    comparisons: Cell<usize>,
    has_new_syntax: Cell<bool>,
}

impl Grammar {
    fn any(&self, input: &mut &str, depth: usize) -> Parsed<Condition> {
        let all = |input: &mut &str| self.all(input, depth);
        let parts = separated(1.., all, keyword("OR")).parse_next(input)?;
        Ok(joined(parts, Condition::Any))
    }

    fn all(&self, input: &mut &str, depth: usize) -> Parsed<Condition> {
        let term = |input: &mut &str| self.term(input, depth);
        let parts = separated(1.., term, keyword("AND")).parse_next(input)?;
        Ok(joined(parts, Condition::All))
    }

    fn term(&self, input: &mut &str, depth: usize) -> Parsed<Condition> {
        require(depth <= DEPTH_MAX, "it nests too deeply", input)?;
        if has(keyword("NOT"), input)? {
            return Ok(self.term(input, depth + 1)?.negated_if(true));
        }
        if has(symbol("("), input)? {
            let inner = self.any(input, depth + 1)?;
            expect(symbol(")"), "expected AND, OR or )").parse_next(input)?;
            return Ok(inner);
        }
        self.comparisons.update(|count| count + 1);
        let fits = self.comparisons.get() <= COMPARISONS_MAX;
        require(fits, "it has too many comparisons", input)?;
        self.comparison(input)
    }

    fn comparison(&self, input: &mut &str) -> Parsed<Condition> {
        let left = self.operand(input)?;
        let operators = ["<>", "!=", "<=", ">=", "=", "<", ">"].map(symbol);
        if let Some(operator) = opt(alt(operators)).parse_next(input)? {
            let right = self.operand(input)?;
            return Ok(match operator {
                "=" | "<>" | "!=" => Condition::Equal(left, right).negated_if(operator != "="),
                "<" | ">=" => less(left, right, input)?.negated_if(operator == ">="),
                _ => less(right, left, input)?.negated_if(operator == "<="),
            });
        }
        if has(keyword("IS"), input)? {
            let is_negated = has(keyword("NOT"), input)?;
            expect(keyword("NULL"), "expected NULL").parse_next(input)?;
            return Ok(Condition::IsNull(left).negated_if(is_negated));
        }
        let is_negated = has(keyword("NOT"), input)?;
        let condition = if has(keyword("IN"), input)? {
            Condition::In(left, choices(input)?)
        } else if has(keyword("BETWEEN"), input)? {
            let below = less(left.clone(), self.operand(input)?, input)?;
            expect(keyword("AND"), "expected AND").parse_next(input)?;
            let above = less(self.operand(input)?, left, input)?;
            Condition::Any(vec![below, above]).negated_if(true)
        } else if has(keyword("STARTSWITH"), input)? {
            let (header, text) = self.header_and_text(left, input)?;
            Condition::StartsWith(header, text)
        } else if has(keyword("ENDSWITH"), input)? {
            let (header, text) = self.header_and_text(left, input)?;
            Condition::EndsWith(header, text)
        } else if has(keyword("CONTAINS"), input)? {
            let (header, text) = self.header_and_text(left, input)?;
            let search = self.searches.borrow().len();
            self.searches.borrow_mut().push(Search { header, text });
            Condition::Contains { header, search }
        } else {
            let stands_alone = matches!(left, Operand::Header(_) | Operand::Boolean(_));
            require(stands_alone && !is_negated, "expected a comparison", input)?;
            Condition::Holds(left)
        };
        Ok(condition.negated_if(is_negated))
    }

    /// The two sides of a test for a part of a string.
    fn header_and_text(&self, left: Operand, input: &mut &str) -> Parsed<(usize, Vec<u8>)> {
        self.has_new_syntax.set(true);
        let Operand::Header(header) = left else {
            return expect(fail, "only a header can be searched").parse_next(input);
        };
        let text = expect(quoted('\''), "expected a string").parse_next(input)?;
        require(!text.is_empty(), "the string to look for is empty", input)?;
        Ok((header, text.into_bytes()))
    }

    fn operand(&self, input: &mut &str) -> Parsed<Operand> {
        let literal = alt((
            quoted('\'').map(|text| Operand::Text(text.into_bytes())),
            number.map(Operand::Number),
            keyword("TRUE").value(Operand::Boolean(true)),
            keyword("FALSE").value(Operand::Boolean(false)),
            keyword("NULL").value(Operand::Null),
        ));
        if let Some(literal) = opt(literal).parse_next(input)? {
            return Ok(literal);
        }
        let bare = word.verify_map(|word: &str| match word {
            "TAGS" => Some(TAG_HEADER.to_owned()),
            _ if KEYWORDS.iter().any(|own| own.eq_ignore_ascii_case(word)) => None,
            _ => {
                self.has_new_syntax.update(|has| has || word.contains('$'));
                Some(word.to_owned())
            }
        });
        let name = alt((quoted('"'), bare));
        let name = expect(name, "expected a header or a value").parse_next(input)?;
        let mut names = self.names.borrow_mut();
        let at = names.iter().position(|own| *own == name);
        let at = at.unwrap_or_else(|| {
            names.push(name);
            names.len() - 1
        });
        require(at < NAMES_MAX, "it names too many headers", input)?;
        Ok(Operand::Header(at))
    }
}

fn joined(mut parts: Vec<Condition>, join: fn(Vec<Condition>) -> Condition) -> Condition {
    match parts.len() {
        1 => parts.remove(0),
        _ => join(parts),
    }
}

fn less(one: Operand, other: Operand, input: &mut &str) -> Parsed<Condition> {
    let is_ordered = |operand: &Operand| matches!(operand, Operand::Header(_) | Operand::Number(_));
    let are_ordered = is_ordered(&one) && is_ordered(&other);
    require(are_ordered, "only numbers have an order", input)?;
    Ok(Condition::Less(one, other))
}

fn choices(input: &mut &str) -> Parsed<BTreeSet<Vec<u8>>> {
    let choice = expect(quoted('\''), "IN takes only strings").map(String::into_bytes);
    let (open, close) = (symbol("("), symbol(")"));
    let list = separated(1.., choice, symbol(","));
    delimited(
        expect(open, "expected ("),
        list,
        expect(close, "expected , or )"),
    )
    .map(|list: Vec<Vec<u8>>| list.into_iter().collect())
    .parse_next(input)
}

fn number(input: &mut &str) -> Parsed<Number> {
    let sign = || opt(one_of(['+', '-']));
    let mantissa = take_while(1.., ('0'..='9', '.'));
    let text = (sign(), mantissa, opt((one_of(['e', 'E']), sign(), digit1))).take();
    let text: &str = terminated(text, spaces).parse_next(input)?;
    let number = Number::parse(text.as_bytes());
    require(number.is_some(), "a number is malformed or too long", input)?;
    Ok(number.unwrap_or_default())
}

/// Text between two quotes, in which a quote is written twice.
fn quoted<'i>(quote: char) -> impl Parser<&'i str, String, Failure> {
    let letter = alt((none_of(quote), (quote, quote).value(quote)));
    let text = terminated(repeat(0.., letter), expect(quote, "a quote is not closed"));
    terminated(preceded(quote, text), spaces)
}

fn word<'i>(input: &mut &'i str) -> Parsed<&'i str> {
    let first = one_of(|letter: char| letter.is_alphabetic() || matches!(letter, '_' | '$'));
    let rest = take_while(0.., |letter: char| {
        letter.is_alphanumeric() || matches!(letter, '_' | '$' | '.')
    });
    terminated((first, rest).take(), spaces).parse_next(input)
}

fn keyword<'i>(wanted: &'static str) -> impl Parser<&'i str, &'i str, Failure> {
    word.verify(move |word: &str| word.eq_ignore_ascii_case(wanted))
}

fn symbol<'i>(wanted: &'static str) -> impl Parser<&'i str, &'i str, Failure> {
    terminated(wanted, spaces)
}

fn spaces<'i>(input: &mut &'i str) -> Parsed<&'i str> {
    multispace0(input)
}

/// Whether `parser` finds its text next, which it then takes.
fn has<'i, T>(parser: impl Parser<&'i str, T, Failure>, input: &mut &'i str) -> Parsed<bool> {
    Ok(opt(parser).parse_next(input)?.is_some())
}

fn expect<'i, T>(
    parser: impl Parser<&'i str, T, Failure>,
    problem: &'static str,
) -> impl Parser<&'i str, T, Failure> {
    cut_err(parser).context(problem)
}

fn require(is_met: bool, problem: &'static str, input: &mut &str) -> Parsed<()> {
    match is_met {
        true => Ok(()),
        false => expect(fail, problem).parse_next(input),
    }
}
