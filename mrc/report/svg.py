"""A chart for a page: its SVG, its legend, and the values that pointing at it gives."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.container import BarContainer
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from mrc.report.drawing import SIZE_INCHES, fit, page_style
from mrc.report.figures import Chart

_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_SVG, _LINK = "{http://www.w3.org/2000/svg}", "{http://www.w3.org/1999/xlink}href"
_SERIES_ID = re.compile(r"series-(\d+)-\d+")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
#: Where along a line across the whole chart it can be pointed at.
_ALONG = (0.05, 0.275, 0.5, 0.725, 0.95)

#: The number of its series or None, its place in the SVG, and its value.
Mark = tuple[int | None, float, float, str]


class Series(NamedTuple):
    name: str
    #: SVG elements that show its look.
    sample: str


class Figure(NamedTuple):
    title: str
    caption: str
    svg: str
    legend: list[Series]
    #: The marks that are read together, after what they have in common, such as a size.
    readings: list[tuple[str, list[Mark]]]


def as_figure(chart: Chart, salt: str) -> Figure:
    """`salt` keeps its ids apart from those of the page's other figures."""
    with page_style(**{"svg.hashsalt": salt}):
        # At 72 dots an inch, Matplotlib's coordinates are the SVG's.
        canvas = Canvas(figsize=SIZE_INCHES, dpi=72, layout="constrained")
        chart.draw(axes := canvas.subplots())
        fit(axes)
        canvas.set_layout_engine("none")
        handles, labels = axes.get_legend_handles_labels()
        numbers = _number_series(axes, handles, labels)
        canvas.savefig(text := io.StringIO(), format="svg", metadata=_NO_METADATA)
    readings: dict[str, list[Mark]] = {}
    for artist, common, (x, y), value in _marks(axes):
        x, y = np.clip((x, y), axes.bbox.min, axes.bbox.max).tolist()
        mark = numbers.get(artist), round(x, 1), round(canvas.bbox.height - y, 1), value
        readings.setdefault(common, []).append(mark)
    root = _tidied(text.getvalue())
    legend = [Series(label.strip(), _sample(root, number)) for number, label in enumerate(labels)]
    is_sideways = axes.yaxis_inverted()
    in_order = sorted(readings.items(), key=lambda reading: (not reading[0], reading[1][0][2 if is_sideways else 1]))
    return Figure(chart.title, chart.caption, _markup(root), legend, in_order)


def _number_series(axes: Axes, handles: list[Any], labels: list[str]) -> dict[Artist, int]:
    numbers: dict[Artist, int] = {}
    for number, (handle, label) in enumerate(zip(handles, labels, strict=True)):
        own = list(handle) if isinstance(handle, BarContainer) else [handle]
        numbers |= dict.fromkeys([*own, *(child for child in axes.get_children() if child.get_gid() == label)], number)
    for position, (artist, number) in enumerate(numbers.items()):
        artist.set_gid(f"series-{number}-{position}")
    return numbers


def _marks(axes: Axes) -> Iterator[tuple[Artist, str, Any, str]]:
    """Each with its artist, what it is read by, its place and its value."""
    to_page, is_sideways = axes.transData.transform, bool(axes.yaxis_inverted())
    for line in axes.lines:
        if line.get_transform() == axes.transData:
            for x, y in (point for point in np.asarray(line.get_xydata()) if np.isfinite(point).all()):
                texts = axes.format_xdata(x), axes.format_ydata(y)
                yield line, texts[is_sideways], to_page((x, y)), texts[not is_sideways]
        elif not line.get_label().startswith("_"):  # type: ignore[attr-defined]
            yield from _across(axes, line)
    for bar in (bar for container in axes.containers for bar in container):
        x, y = bar.get_center()
        if is_sideways:
            yield bar, axes.format_ydata(y), to_page((x, y)), axes.format_xdata(bar.get_width())
        else:
            yield bar, axes.format_xdata(x), to_page((x, y)), axes.format_ydata(bar.get_height())
    for text in axes.texts if any(isinstance(mesh, QuadMesh) for mesh in axes.collections) else ():
        x, y = text.get_position()
        yield text, f"{axes.format_ydata(y)} at {axes.format_xdata(x)}", to_page((x, y)), text.get_text()


def _across(axes: Axes, line: Line2D) -> Iterator[tuple[Artist, str, Any, str]]:
    """Of a line that marks one value on one axis."""
    x, y = np.asarray(line.get_xydata())[0]
    is_level = line.get_transform() == axes.get_yaxis_transform()
    value = axes.format_ydata(y) if is_level else axes.format_xdata(x)
    for share in _ALONG:
        yield line, "", line.get_transform().transform((share, y) if is_level else (x, share)), value


def _tidied(svg: str) -> ElementTree.Element:
    """As a part of an HTML page, at half the length: no namespaces, no ids that nothing uses, and fewer digits."""
    root = ElementTree.fromstring(_CONTROL.sub("\ufffd", svg))
    for element in root.iter():
        element.tag, element.tail = element.tag.removeprefix(_SVG), None
        attributes = element.attrib
        if element.tag != "text":
            element.text = None
        if element.tag == "g" and (match := _SERIES_ID.fullmatch(attributes.pop("id", ""))):
            attributes["data-series"] = match[1]
        if _LINK in attributes:
            attributes["href"] = attributes.pop(_LINK)
        for name in attributes.keys() & {"d", "x", "y", "transform"}:
            attributes[name] = " ".join(re.sub(r"(\.\d\d)\d+", r"\1", attributes[name]).split())
    root.attrib = {"viewBox": root.attrib["viewBox"], "aria-hidden": "true"}
    return root


def _sample(root: ElementTree.Element, number: int) -> str:
    """A stretch of its line with a marker, or a piece of its bar."""
    sample, group = ElementTree.Element("g"), root.find(f".//g[@data-series='{number}']")
    if group is not None and (path := group.find("path")) is not None:
        style = path.get("style", "")
        ElementTree.SubElement(sample, "path", d="M0 6H28" if "fill: none" in style else "M8 0h12v12H8z", style=style)
    if group is not None and (marker := group.find(".//use")) is not None:
        ElementTree.SubElement(sample, "use", marker.attrib | {"x": "14", "y": "6"})
    return _markup(sample)


def _markup(element: ElementTree.Element) -> str:
    return ElementTree.tostring(element, encoding="unicode")
