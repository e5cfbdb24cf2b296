"""PDFs made to order."""

import base64
import io

from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject


def page(text):
    return b"BT /F1 12 Tf 72 720 Td (%b) Tj ET\n" % text.encode()


def pdf(*pages, password=None):
    """In base64. Each page is its drawing commands."""
    writer, file = PdfWriter(), io.BytesIO()
    for commands in pages:
        sheet, stream = writer.add_blank_page(612, 792), StreamObject()
        font = _object(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        sheet[NameObject("/Resources")] = _object(Font=_object(F1=font))
        stream.set_data(commands)
        sheet.replace_contents(stream.flate_encode())
    if password:
        writer.encrypt(password)
    writer.write(file)
    return base64.b64encode(file.getvalue()).decode()


def _object(**entries):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})
