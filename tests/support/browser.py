"""Headless Chromium and Firefox, from PATH, behind one interface. WebDriver is the one protocol
that gives both of them a mouse, a wheel, keys and several fingers."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-smooth-scrolling",
]
DESKTOP, PHONE = (1280, 900, 1), (390, 844, 2)  # width, height and pixel ratio
# WebDriver's codes for keys.
TAB, ENTER, SHIFT, CONTROL, ALT, ESCAPE, RIGHT = "\ue004\ue006\ue008\ue009\ue00a\ue00c\ue014"
# Runs before a page's own scripts.
LISTENER = """() => {
  window.complaints = [];
  addEventListener("error", (event) => complaints.push(event.message));
  addEventListener("securitypolicyviolation", (event) => complaints.push(event.blockedURI));
}"""


def _program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"{names[0]} is not on PATH")


def _chromium(webdriver, dark):
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium", "chromium-browser")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    scheme = f"--blink-settings=preferredColorScheme={int(not dark)}"
    for flag in (*CHROMIUM_FLAGS, *as_root, scheme):
        options.add_argument(flag)
    options.enable_bidi = True
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def _firefox(webdriver, dark):
    options = webdriver.FirefoxOptions()
    options.binary_location = _program("firefox-esr", "firefox")
    options.add_argument("-headless")
    options.set_preference("layout.css.prefers-color-scheme.content-override", int(not dark))
    options.set_preference("general.smoothScroll", False)
    options.set_preference("dom.w3c_touch_events.enabled", 1)
    options.enable_bidi = True
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))


@contextmanager
def browser(name, dark=False):
    """A `Tab` of "chromium" or "firefox"."""
    webdriver = pytest.importorskip("selenium.webdriver")
    with {"chromium": _chromium, "firefox": _firefox}[name](webdriver, dark) as driver:
        driver.command_executor.client_config.websocket_interval = 0.002
        driver.script.pin(LISTENER)
        yield Tab(driver)
        # Selenium's reader is a daemon that can take ten seconds to notice that it was hung up on.
        driver._websocket_connection.response_wait_timeout = 0


class Tab:
    """Points are (x, y) in the window. Each action returns once the page has been drawn again."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, url, size=DESKTOP):
        width, height, ratio = size
        viewport = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(
            self.driver.current_window_handle, viewport, device_pixel_ratio=ratio
        )
        self.driver.get(url)
        self.settle()

    def js(self, expression, *arguments):
        """The value of an expression, or of the promise that it gives."""
        # In Firefox, execute_script cannot see a page's constants.
        function = f"async function () {{ return JSON.stringify(await ({expression}) ?? null); }}"
        return json.loads(self.driver.script.execute(function, *arguments)["value"])

    def settle(self):
        self.js("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def wait_until(self, expression):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.driver, 20, 0.02).until(lambda _: self.js(expression), expression)

    def texts(self, selector):
        """What each visible match shows, with plain single spaces."""
        shown = "[...document.querySelectorAll(arguments[0])].filter((it) => it.checkVisibility())"
        return [
            " ".join(it.split()) for it in self.js(f"{shown}.map((it) => it.innerText)", selector)
        ]

    def text(self, selector):
        return " ".join(self.texts(selector))

    def point_of(self, target):
        """A point as it is, or the middle of a selector's first match, scrolled into view."""
        if not isinstance(target, str):
            return target
        return self.js(
            """((it) => {
              it.scrollIntoView({ block: "nearest" });
              const { x, y, width, height } = it.getBoundingClientRect();
              return [x + width / 2, y + height / 2];
            })(document.querySelector(arguments[0]))""",
            target,
        )

    def hover(self, target):
        self._perform(_pointer("mouse", [_move(self.point_of(target))]))

    def click(self, target, by="mouse"):
        self.drag([self.point_of(target)], by=by)

    def drag(self, *paths, by="mouse", holding=None):
        """Each path is a list of points, for the mouse or for one finger."""
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        sources = [
            _pointer(by, [_move(path[0]), down, *map(_move, path[1:]), up], finger)
            for finger, path in enumerate(paths)
        ]
        self._perform(*sources, holding=holding)

    def wheel(self, point, down, holding=None):
        scroll = _move(point) | {"type": "scroll", "deltaX": 0, "deltaY": down}
        self._perform({"type": "wheel", "id": "wheel", "actions": [scroll]}, holding=holding)

    def press(self, keys, holding=None):
        strokes = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self._perform(_keyboard(strokes), holding=holding)

    def _perform(self, *sources, holding=None):
        held = [[_keyboard([{"type": it, "value": holding}])] for it in ("keyDown", "keyUp")]
        for actions in [held[0], sources, held[1]] if holding else [sources]:
            self.driver.execute("actions", {"actions": list(actions)})
        self.settle()


def line(start, stop, steps=6):
    """A path for `Tab.drag`."""
    return [[a + (b - a) * n / steps for a, b in zip(start, stop)] for n in range(steps + 1)]


def _move(point):
    x, y = map(round, point)
    return {"type": "pointerMove", "x": x, "y": y, "duration": 0, "origin": "viewport"}


def _pointer(kind, actions, finger=0):
    parameters = {"pointerType": kind}
    return {
        "type": "pointer",
        "id": f"{kind}{finger}",
        "parameters": parameters,
        "actions": actions,
    }


def _keyboard(actions):
    return {"type": "key", "id": "keyboard", "actions": actions}
