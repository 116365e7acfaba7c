"""What LaTeX's common macros and environments are to a sentence."""

import re

from headlong.editing.formats.base import names

# Their last argument is part of the sentence. The number is how many they take in braces.
MARKING = dict.fromkeys(
    names(
        "emph textbf textit textsc textsl textrm textsf textup textmd textnormal underline uline "
        "mbox text hl alert enquote hyperref MakeUppercase"
    ),
    1,
) | dict.fromkeys(names("href textcolor colorbox hyperlink"), 2)
# Their last argument is a block of its own, and so is an optional one.
HEADING = dict.fromkeys(
    names(
        "part chapter section subsection subsubsection paragraph subparagraph caption title "
        "subtitle frametitle framesubtitle abstract keywords"
    ),
    1,
) | {"captionof": 2, "parbox": 2, "multicolumn": 3, "multirow": 3}
NOTES = names("footnote footnotetext thanks marginpar todo")
# These end a block, and their arguments are no prose.
ENDING = names(
    "par item bibitem newpage clearpage cleardoublepage maketitle tableofcontents vspace hline "
    "cline toprule midrule bottomrule cmidrule includegraphics input include bibliography author "
    "bibliographystyle appendix bigskip medskip smallskip vfill date affiliation address email "
    "usepackage documentclass setlength setcounter addtocounter pagestyle thispagestyle "
    "addcontentsline lstinputlisting pause lstset hypersetup"
)
DEFINING = re.compile(r"[gex]?def|let|(?:re)?new[a-z]+|providecommand|(?:Declare|New|Renew)\w+")
BREAKING = names("\\ newline linebreak")
# A reader does not see these, nor their arguments.
UNSEEN = names("label index hspace nocite glossary color phantom footnotemark")
SWITCHES = names(
    "bf it em rm sf sc sl bfseries itshape slshape scshape rmfamily sffamily normalfont tiny "
    "scriptsize footnotesize small normalsize large Large LARGE huge Huge centering raggedright "
    "noindent indent protect relax nobreak hfill - / @ !"
)
CODE_SWITCHES = names("tt ttfamily")
# They give a word of the sentence, whatever their arguments hold.
CODE = re.compile(
    r"texttt|url|path|code|cs|(?:[a-zA-Z]*ref|[a-zA-Z]*[cC]ite[a-z]*)|foreignlanguage"
)
LETTERS = "ss|ae|AE|oe|OE|o|O|aa|AA|l|L|textendash|textemdash"
SPACES = frozenset(" \n\t,;") | {"quad", "qquad", "space", "thinspace"}

# Their content is not read as LaTeX at all.
VERBATIM = (
    r"[A-Za-z]*[vV]erbatim\*?|lstlisting|minted|comment|filecontents\*?|alltt|[a-z]*code\*?|S?input"
)
NO_PROSE = re.compile(
    r"(?:\w*(?:equations?|eqnarray|math)|\w*align(?:at)?|gather|multline|empheq|d?array|tikz\w*"
    r"|picture|pspicture|algorithmic|thebibliography|tabbing|CCSXML|otherlanguage)\*?"
)
# The number of their arguments in braces, where those may be set off by a space.
TABLES = {"tabular": 1, "tabular*": 2, "tabularx": 2, "tabulary": 2, "longtable": 1, "minipage": 1}
