//! Chromium within a namespace, driven over WebDriver.

use std::{
    fs,
    os::unix::process::CommandExt,
    process::Stdio,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, geteuid},
};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::{
    http,
    net::{Namespace, Process},
    wait_until,
};

const DRIVER: &str = "http://127.0.0.1:9515";
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";
/// Finds the control that has this text, within the open dialog if there is one.
const FIND: &str = "const within = document.querySelector('dialog') ?? document;
    const words = (it) => it.ariaLabel ?? (it.matches('label') ? it.firstChild : it).textContent;
    const found = [...within.querySelectorAll('a, button, label, input')]
        .find((it) => it.checkVisibility() && words(it).trim().startsWith(arguments[0]));
    found?.scrollIntoView({block: 'center'});
    return found?.control ?? found;";

pub mod key {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";
    pub const LEFT: &str = "\u{e012}";
    pub const DOWN: &str = "\u{e015}";
}

pub struct Browser<'a> {
    host: &'a Namespace,
    session: String,
    driver: Process,
    folder: TempDir,
}

impl<'a> Browser<'a> {
    pub fn open(host: &'a Namespace) -> Self {
        host.ip("link set lo up");
        let (folder, mut command) = (TempDir::new().unwrap(), host.command("chromedriver"));
        command.arg("--port=9515").env("HOME", folder.path()).env("TMPDIR", folder.path());
        let driver = Process::spawn(command.process_group(0).stdout(Stdio::null()));
        let mut browser = Self { host, session: String::new(), driver, folder };
        wait_until("the driver answers", || {
            http::request(host, "GET", &format!("{DRIVER}/status"), &[], "").is_ok()
        });
        // Over a pipe, the browser ends with its driver.
        let flags = "--headless --remote-debugging-pipe --disable-gpu --no-proxy-server \
            --disable-background-networking --disable-component-update --disable-dev-shm-usage";
        let flags = flags.split_whitespace().chain(geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({
            "acceptInsecureCerts": true,
            "goog:loggingPrefs": {"browser": "SEVERE"},
            "goog:chromeOptions": {"args": Vec::from_iter(flags)},
        });
        let session = browser.call("POST", "", json!({"capabilities": {"alwaysMatch": options}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        let downloads = json!({"behavior": "allow", "downloadPath": browser.folder.path()});
        browser.devtools("Browser.setDownloadBehavior", downloads);
        browser.resize(1280, 900);
        browser
    }

    #[track_caller]
    fn call(&self, method: &str, route: &str, body: Json) -> Json {
        self.try_call(method, route, body).unwrap_or_else(|why| panic!("{route}: {why}"))
    }

    fn try_call(&self, method: &str, route: &str, body: Json) -> Result<Json, Json> {
        let url = format!("{DRIVER}/session{}{route}", self.session);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let answer =
            http::request(self.host, method, &url, &[], &body).map_err(|it| it.to_string())?;
        let value = answer.json()["value"].take();
        if answer.status == 200 { Ok(value) } else { Err(value["message"].clone()) }
    }

    /// Chromium's own protocol, for what WebDriver lacks.
    pub fn devtools(&self, command: &str, parameters: Json) -> Json {
        self.call("POST", "/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    pub fn go(&self, url: &str) {
        self.call("POST", "/url", json!({"url": url}));
    }

    /// Later commands go to the new window. The earlier ones stay in view.
    pub fn new_window(&self) {
        let window = self.call("POST", "/window/new", json!({"type": "window"}));
        self.call("POST", "/window", json!({"handle": window["handle"]}));
    }

    pub fn url(&self) -> String {
        self.call("GET", "/url", Json::Null).as_str().unwrap().into()
    }

    /// Gives what the body of a function returns, or what its promise resolves to.
    #[track_caller]
    pub fn run(&self, script: &str) -> Json {
        self.call("POST", "/execute/sync", json!({"script": script, "args": []}))
    }

    /// What a person sees in the elements that fit, with single spaces. It is empty while a page loads.
    pub fn text(&self, selector: &str) -> String {
        let script = "return [...document.querySelectorAll(arguments[0])].map((it) => it.innerText).join(' ')";
        let text =
            self.try_call("POST", "/execute/sync", json!({"script": script, "args": [selector]}));
        let text = text.unwrap_or_default();
        Vec::from_iter(text.as_str().unwrap_or_default().split_whitespace()).join(" ")
    }

    /// Waits until the elements show all of `words` at once.
    #[track_caller]
    pub fn expect(&self, selector: &str, words: &[&str]) {
        let deadline = Instant::now() + Duration::from_secs(80);
        wait_until("the page shows that", || {
            let text = self.text(selector);
            assert!(
                Instant::now() < deadline,
                "`{selector}` lacks {words:?}: {}",
                self.text("body")
            );
            words.iter().all(|it| text.contains(it))
        });
    }

    /// Clicks the link or button that starts with this text.
    #[track_caller]
    pub fn click(&self, text: &str) {
        self.act(text, "click", json!({}));
    }

    /// Types into the field with this label, in place of what it has.
    #[track_caller]
    pub fn fill(&self, label: &str, text: &str) {
        self.act(label, "clear", json!({}));
        self.choose(label, text);
    }

    /// Picks an option by typing its start.
    #[track_caller]
    pub fn choose(&self, label: &str, text: &str) {
        self.act(label, "value", json!({"text": text}));
    }

    /// Tries again while the control is not there, or is being replaced.
    #[track_caller]
    fn act(&self, text: &str, action: &str, body: Json) {
        wait_until(&format!("`{text}` can be used"), || {
            let found =
                self.try_call("POST", "/execute/sync", json!({"script": FIND, "args": [text]}));
            let route = |it: Json| Some(format!("/element/{}/{action}", it[ELEMENT].as_str()?));
            found
                .ok()
                .and_then(route)
                .is_some_and(|it| self.try_call("POST", &it, body.clone()).is_ok())
        });
    }

    /// Presses these keys, wherever the focus is.
    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|it| json!({"type": it, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.call("POST", "/actions", json!({"actions": [keyboard]}));
    }

    pub fn resize(&self, width: u32, height: u32) {
        let screen =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    /// `light` or `dark`.
    pub fn prefer(&self, scheme: &str) {
        let features = [json!({"name": "prefers-color-scheme", "value": scheme})];
        self.devtools("Emulation.setEmulatedMedia", json!({"features": features}));
    }

    /// A PNG of what is in view.
    pub fn screenshot(&self) -> Vec<u8> {
        BASE64_STANDARD
            .decode(self.call("GET", "/screenshot", Json::Null).as_str().unwrap())
            .unwrap()
    }

    /// Waits for a file that the page saves.
    pub fn download(&self, name: &str) -> Vec<u8> {
        let path = self.folder.path().join(name);
        wait_until("the file is saved", || path.metadata().is_ok_and(|it| it.len() > 0));
        fs::read(path).unwrap()
    }

    /// What scripts have thrown, and what the page's own policy has blocked, since the last call.
    pub fn errors(&self) -> Vec<String> {
        let entries = self.call("POST", "/se/log", json!({"type": "browser"}));
        let faults = entries.as_array().unwrap().iter().filter(|it| it["source"] != "network");
        faults.map(|it| it["message"].to_string()).collect()
    }
}

impl Drop for Browser<'_> {
    fn drop(&mut self) {
        self.try_call("DELETE", "", Json::Null).ok();
        killpg(Pid::from_raw(self.driver.0.id() as i32), Signal::SIGKILL).ok();
    }
}
