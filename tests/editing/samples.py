"""A small document of each text format. Each § is a "teh" in prose; any other "teh" must stay."""

import json

_NOTEBOOK = {
    "cells": [
        {
            "cell_type": "markdown",
            "metadata": {"source": "teh tag"},
            "source": ["# On § title\n", "\n", 'Say "é" to § *big\n', "dog* and § `teh code`."],
        },
        {
            "source": "It is § string.\n\n- Item of § list",
            "metadata": {},
            "cell_type": "markdown",
        },
        {
            "cell_type": "code",
            "execution_count": 1,
            "metadata": {},
            "outputs": [{"name": "stdout", "output_type": "stream", "text": ["See teh output"]}],
            "source": ["print('see teh code')"],
        },
    ],
    "metadata": {},
    "nbformat": 4,
    "nbformat_minor": 4,
}

SAMPLES = {
    "a.rst": """\
:orphan:

On § title
============

Use § ``teh code`` with *§ stress*, :func:`teh_name`, :ref:`§ link <teh-label>`
and `§ site <https://a.org/teh>`_, or `teh target`_ [1]_. Here is § block::

    see teh literal

.. _teh target: https://a.org/teh

.. note:: Mind § gap, and
   mind § step.

.. code-block:: python

   print("see teh code")

.. function:: teh(name)
   :module: teh

   Returns § name.

   :param teh: Sets § value.

.. versionadded:: 3.1
   Added § flag.

.. see teh comment

- Item of § list

+------------------+-------+
| Head of §      | Other |
+==================+=======+
| Cell with § two| Cell  |
| lines of § text| two   |
+------------------+-------+

.. [1] See § note.
""",
    "a.tex": r"""\documentclass{article}
\newcommand{\teh}[1]{see teh macro #1}
\title{On § title}
\begin{document}
\section{On § heading}\label{teh}
Use § \emph{word in § middle} of $teh + 1$, 50\% of § caf\'e~\cite{teh}, % see teh comment
and § \texttt{teh code} or \verb|see teh|.\footnote{See § note.}
Try \href{https://a.org/teh%20}{§ site}.
\begin{equation}
  \text{see teh formula}
\end{equation}
\begin{itemize}
  \item Item of § list
\end{itemize}
\begin{verbatim}
see teh { listing
\end{verbatim}
\begin{tabular}{ll}
Cell of § row & Cell in § row \\
\end{tabular}
\end{document}
see teh rest
""",
    "a.html": """\
<!DOCTYPE html>
<html lang="en"><head><title>On § title</title><style>p { color: teh }</style>
<script>let a = "see teh <b>code</b>";</script></head>
<body><!-- see teh comment -->
<p class="teh">Use § <b>word in
  § middle</b> &amp; § caf&eacute;, <code>teh code</code> and <a href="/teh">
  § site </a>.<br>See <img src="teh.png" alt="Map of § town"> on § left.
<p>Keep <span translate="no">teh name</span> in § text {{ teh }}.</p>
<pre>see teh listing</pre>
<ul><li>Item of § list<li>Item in § list</ul>
</body></html>
""",
    "a.adoc": """\
= On § title
Ann Teh <teh@a.org>
:name: see teh value

Use § *word in
§ middle*, `teh code`, {name} and https://a.org/teh[§ site].footnote:[See § note.]

// see teh comment
[source,python]
----
print("see teh code")
----

.Title of § list
* Item of § list
Term:: Text of § term

NOTE: Mind § gap.

 see teh literal

|===
|Cell of § row |Cell in § row
|===
""",
    "a.mdx": """\
import {Tabs} from 'see teh module'

export const meta = {
  title: 'see teh title',

  text: 'She have teh blank line above.',
}

# On § title

<Tabs label="see teh label" values={[{a: 'teh > b'}]}>
    <Tab
      name="teh"
    >
        Prose in § component, with {props.teh} and <Badge kind="teh">§ badge</Badge>.
    </Tab>
</Tabs>

{/* see teh comment */}

```js
const a = <b>see teh code</b> {
```

After § code.
""",
    "a.md": """\
See [§ link](https://a.org/teh "teh"), [teh ref] and ![map of § town](teh.png).

<p align="center">Text of § block</p>

[teh ref]: https://a.org/teh
""",
    "a.ipynb": json.dumps(_NOTEBOOK, indent=1, ensure_ascii=False) + "\n",
    "a.srt": """\
1
00:00:01,000 --> 00:00:02,000
<i>We saw §</i>

2
00:00:02,100 --> 00:00:04,000
{\\an8}dog in §
garden.

3
00:00:05,000 --> 00:00:06,000
- Where is § cat?
- On § roof.
""",
    "a.vtt": """\
WEBVTT - see teh header

NOTE see teh remark

see teh name
00:01.000 --> 00:02.000 align:start
<v Teh>We saw § dog &amp; §

00:02.100 --> 00:04.000
<c.teh>cat</c> in <00:03.000>§ garden.
""",
    "a.po": """\
msgid ""
msgstr "Language: en\\nContent-Type: text/plain; charset=UTF-8\\n"

# see teh comment
#, python-format
msgid "see teh source %(teh)s"
msgstr ""
"Say \\"hi\\" to § dog %(teh)s and "
"§ cat.\\n"

msgid "one teh"
msgid_plural "many teh"
msgstr[0] "One of § <a href=\\"teh\\">files in § box</a>"
msgstr[1] "Many of § files"

#~ msgid "see teh old"
#~ msgstr "see teh old"
""",
    "a.csv": 'id,text,code\n1,Use § door,see teh code\n2,"Say ""hi"" to § dog,\nand § cat.",teh\n',
    "a.py": '''\
#!/usr/bin/env python
"""Reads § file.

>>> print("see teh code")
"""

def teh(name):  # noqa: teh
    """Returns § name.

    :param teh: Sets § value.
    """
    # Keeps § value, since
    # § caller needs `teh code`.
    # teh = print(name)
    return f(
        """see teh string"""
    )
''',
    "a.c": """\
#include <teh.h>
/*
 * Reads § file, and
 * returns § size.
 * @param teh Sets § value.
 */
int teh(void) { return puts("// see teh string"); }  // Calls § library.
""",
}
COLUMNS = {"a.csv": ["text"]}
