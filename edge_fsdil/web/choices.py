"""What a route is given: the running site, and the view, camera or classifier that the request's query means."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request

from edge_fsdil.api import Classifier
from edge_fsdil.site.config import View, choose_name
from edge_fsdil.web.service import Service


def _service(request: Request) -> Service:
    """A request sees every edit that was made before it."""
    service: Service = request.app.state.service
    service.table.follow()
    return service


Running = Annotated[Service, Depends(_service)]
Name = Annotated[str | None, Query(description="It may be left out when there is only one.")]


def _view(service: Running, view: Name = None) -> View:
    return service.table.setup.view(view)


def _camera(service: Running, camera: Name = None, view: Name = None) -> str:
    setup = service.table.setup
    return setup.view(view).camera if camera is None and view else choose_name(camera, setup.cameras, "camera")


def _classifier_name(service: Running, classifier: Name = None, view: Name = None) -> str:
    return service.site.choose_classifier(classifier, view)[0]


def _classifier(service: Running, classifier: Name = None, view: Name = None) -> Classifier:
    return service.classifier(classifier, view)


def _view_if_named(service: Running, view: Annotated[str | None, Query(description="Default: all.")] = None) -> Any:
    return view and service.table.setup.view(view).name


ChosenView = Annotated[View, Depends(_view)]
ChosenCamera = Annotated[str, Depends(_camera)]
ClassifierName = Annotated[str, Depends(_classifier_name)]
ChosenClassifier = Annotated[Classifier, Depends(_classifier)]
ViewFilter = Annotated[str | None, Depends(_view_if_named)]
