//! Tokens, the sessions of browsers, and links that log in once.
//!
//! A request looks its secret up in a snapshot, and so never waits for the disk.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use shaper_engine::{
    clock,
    report::{
        status::Stored,
        tokens::{Role, TokenReport},
    },
};
use shaper_policy::{
    refuse,
    syntax::{
        problems::{Problems, suggest},
        values::check_name,
    },
};
use tokio::sync::watch;

use super::{author::Holder, journal, mutex::lock, unrestored::Unrestored};
pub use crate::state::token_store::Digest;
use crate::state::token_store::{Session, Token, TokenStore};

pub const SESSION_LASTS: Duration = Duration::from_hours(7 * 24);
pub const LINK_LASTS: Duration = Duration::from_mins(10);
const MOST_TOKENS: usize = 1000;
/// Of each token. The oldest makes room, and so does the oldest link.
const MOST_SESSIONS: usize = 100;
const MOST_LINKS: usize = 100;
const RETRY_EVERY: Duration = Duration::from_secs(1);

pub struct Tokens {
    valid: watch::Sender<Arc<[Token]>>,
    /// Held for the whole of a change.
    store: Mutex<TokenStore>,
    links: Mutex<Vec<Link>>,
    save_error: Mutex<Option<String>>,
    unrestored: Unrestored,
}

struct Link {
    digest: Digest,
    /// The token that it turns into.
    holder: Holder,
    /// By the uptime.
    until: Duration,
}

/// Whether a change holds even if it cannot be saved yet.
#[derive(PartialEq)]
enum Unsaved {
    Refuse,
    Keep,
}

impl Tokens {
    pub(super) fn restore(data_dir: &Path, unrestored: &Unrestored) -> Self {
        let store = TokenStore::new(data_dir);
        let tokens = unrestored.track(Stored::Tokens, store.load()).unwrap_or_default();
        Self {
            valid: watch::Sender::new(tokens.into()),
            store: store.into(),
            links: Mutex::default(),
            save_error: Mutex::default(),
            unrestored: unrestored.clone(),
        }
    }

    /// By the digest of a token or of a session.
    pub fn holder(&self, digest: &Digest) -> Option<Holder> {
        let (tokens, now) = (self.valid.borrow(), Timestamp::now());
        let has_it = |token: &&Token| {
            token.digest.as_ref() == Some(digest)
                || token.sessions.iter().any(|it| it.digest == *digest && it.until > now)
        };
        tokens.iter().find(has_it).map(|it| Holder { name: it.name.clone(), role: it.role })
    }

    /// Returns once nobody holds this any more.
    pub async fn revocation(self: Arc<Self>, digest: Digest) {
        const LOOK_FOR_EXPIRY: Duration = Duration::from_secs(60);
        let mut changes = self.valid.subscribe();
        while self.holder(&digest).is_some() {
            tokio::time::timeout(LOOK_FOR_EXPIRY, changes.changed()).await.ok();
        }
    }

    pub fn list(&self) -> Vec<TokenReport> {
        let tokens = unexpired(&self.valid.borrow()).into_iter();
        let report = |Token { name, role, created, digest, sessions }| {
            let until = sessions.last().filter(|_| digest.is_none()).map(|it: &Session| it.until);
            TokenReport { name, role, created, until, sessions: sessions.len() }
        };
        tokens.map(report).collect()
    }

    /// Gives its secret.
    pub fn add(self: &Arc<Self>, holder: Holder) -> Result<String> {
        check_name(&holder.name).map_err(Problems::of)?;
        let secret = format!("shaper_{}", secret()?);
        let digest = Some(Digest::of(&secret));
        self.change(Unsaved::Refuse, |tokens| insert(tokens, holder, digest).map(drop))?;
        Ok(secret)
    }

    /// It works at once, even if it cannot be saved. `name` may be that of a link that is unused.
    pub fn remove(self: &Arc<Self>, name: &str) -> Result<()> {
        if lock(&self.links).extract_if(.., |it| it.holder.name == name).count() > 0 {
            return Ok(());
        }
        self.change(Unsaved::Keep, |tokens| {
            let Some(place) = tokens.iter().position(|it| it.name == name) else {
                let hint = suggest(name, tokens.iter().map(|it| it.name.as_str()));
                refuse!("no token is named `{name}`; {hint}");
            };
            tokens.remove(place);
            Ok(())
        })
    }

    /// Gives the secret of a new link, and the name of the token that it turns into.
    pub fn add_link(&self, role: Role) -> Result<(String, String)> {
        let (secret, mut links) = (secret()?, lock(&self.links));
        let name = format!("link-{:08x}", getrandom::u32()?);
        if links.len() >= MOST_LINKS {
            links.remove(0);
        }
        let (holder, until) = (Holder { name: name.clone(), role }, clock::uptime() + LINK_LASTS);
        links.push(Link { digest: Digest::of(&secret), holder, until });
        Ok((secret, name))
    }

    /// Uses the link up, and gives the secret of a session.
    pub fn log_in_by_link(self: &Arc<Self>, digest: &Digest) -> Result<Option<String>> {
        let link = lock(&self.links).extract_if(.., |it| it.digest == *digest).next();
        let Some(Link { holder, .. }) = link.filter(|it| it.until > clock::uptime()) else {
            return Ok(None);
        };
        self.change(Unsaved::Keep, |tokens| open_session(insert(tokens, holder, None)?)).map(Some)
    }

    /// Gives the secret of a session. Only a token opens one, or a session could renew itself.
    pub fn log_in(self: &Arc<Self>, digest: &Digest) -> Result<Option<String>> {
        let is_it = |token: &Token| token.digest.as_ref() == Some(digest);
        if !self.valid.borrow().iter().any(is_it) {
            return Ok(None);
        }
        self.change(Unsaved::Keep, |tokens| {
            tokens.iter_mut().find(|it| is_it(it)).map(open_session).transpose()
        })
    }

    pub fn log_out(self: &Arc<Self>, digest: &Digest) -> Result<()> {
        self.change(Unsaved::Keep, |tokens| {
            tokens.iter_mut().for_each(|token| token.sessions.retain(|it| it.digest != *digest));
            Ok(())
        })
    }

    pub fn save_error(&self) -> Option<String> {
        lock(&self.save_error).clone()
    }

    fn change<T>(
        self: &Arc<Self>,
        unsaved: Unsaved,
        edit: impl FnOnce(&mut Vec<Token>) -> Result<T>,
    ) -> Result<T> {
        let store = lock(&self.store);
        // A file that cannot be read must not be written over.
        if self.unrestored.has(Stored::Tokens) {
            self.valid.send_replace(self.unrestored.track(Stored::Tokens, store.load())?.into());
        }
        let mut tokens = unexpired(&self.valid.borrow());
        let outcome = edit(&mut tokens)?;
        if unsaved == Unsaved::Refuse {
            store.save(&tokens).context("no token is made")?;
        }
        self.valid.send_replace(tokens.into());
        let was_failing = self.save_error().is_some();
        if unsaved == Unsaved::Keep && !self.save(&store) && !was_failing {
            let tokens = self.clone();
            thread::Builder::new().spawn(move || {
                while !tokens.save(&lock(&tokens.store)) {
                    thread::sleep(RETRY_EVERY);
                }
            })?;
        }
        Ok(outcome)
    }

    /// Tells whether it has succeeded.
    fn save(&self, store: &TokenStore) -> bool {
        let tokens = self.valid.borrow().clone();
        let saved = store.save(&tokens).context("a restart would undo the last changes to tokens");
        let (mut last, error) = (lock(&self.save_error), saved.err().map(|it| format!("{it:#}")));
        journal::save(&last, &error, "the tokens are saved again");
        *last = error;
        last.is_none()
    }
}

fn secret() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(hex::encode(bytes))
}

fn unexpired(tokens: &[Token]) -> Vec<Token> {
    let (mut tokens, now) = (tokens.to_vec(), Timestamp::now());
    tokens.retain_mut(|token| {
        token.sessions.retain(|it| it.until > now);
        token.digest.is_some() || !token.sessions.is_empty()
    });
    tokens
}

fn insert(tokens: &mut Vec<Token>, holder: Holder, digest: Option<Digest>) -> Result<&mut Token> {
    let Holder { name, role } = holder;
    if tokens.iter().any(|it| it.name == name) {
        refuse!("there is a token `{name}` already: to replace it, remove it first");
    }
    if tokens.len() >= MOST_TOKENS {
        refuse!("there are {MOST_TOKENS} tokens, which is the limit");
    }
    Ok(tokens.push_mut(Token {
        name,
        role,
        created: Timestamp::now(),
        digest,
        sessions: Vec::new(),
    }))
}

fn open_session(token: &mut Token) -> Result<String> {
    let secret = secret()?;
    if token.sessions.len() >= MOST_SESSIONS {
        token.sessions.remove(0);
    }
    let until = Timestamp::now() + SESSION_LASTS;
    token.sessions.push(Session { digest: Digest::of(&secret), until });
    Ok(secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_and_sessions_end_in_time() {
        let folder = tempfile::tempdir().unwrap();
        let tokens = Arc::new(Tokens::restore(folder.path(), &Unrestored::default()));
        let [late, timely] = [(); 2].map(|()| Digest::of(&tokens.add_link(Role::View).unwrap().0));
        lock(&tokens.links)[0].until = clock::uptime();
        assert_eq!(tokens.log_in_by_link(&late).unwrap(), None);
        let (leaked, name) = tokens.add_link(Role::Admin).unwrap();
        tokens.remove(&name).unwrap();
        assert_eq!(tokens.log_in_by_link(&Digest::of(&leaked)).unwrap(), None);

        let session = Digest::of(&tokens.log_in_by_link(&timely).unwrap().unwrap());
        assert_eq!(tokens.holder(&session).unwrap().role, Role::View);
        assert_eq!(tokens.log_in(&session).unwrap(), None);
        let end = |all: &mut Vec<Token>| {
            all[0].sessions[0].until = Timestamp::now();
            Ok(())
        };
        tokens.change(Unsaved::Refuse, end).unwrap();
        assert!(tokens.holder(&session).is_none() && tokens.list().is_empty());
    }
}
